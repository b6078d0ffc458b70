"""Process groups and collectives"""
