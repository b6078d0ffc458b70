collect_ignore = ["inside"]  # test_model_code.py runs these, in the trainers' own environment
