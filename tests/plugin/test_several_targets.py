"""Fixes with several targets, in several modules and projects."""

import pytest

PLUGIN = """
    from mcore_fixes.engine import hooks
    from mcore_fixes import projects, releases, status
    from mcore_fixes.fix import CannotWrap, Damage, Fix, NotNeeded, Releases, Target
    from mcore_fixes.engine.gate import never_raises, should_fix

    for name in ("toy", "twin"):
        projects.PROJECTS[name] = projects.Project(name)
        releases.TESTED.append(releases.Release(name, "1.2.0"))

    @never_raises("both")
    def is_wrong(value):
        return value + 0 == 0

    def cures():
        return should_fix("both", "cured")

    def wrap(original):
        if original.__doc__ == "right":
            raise NotNeeded("is right")
        if original.__doc__ == "strange":
            raise CannotWrap("it is strange")
        return lambda x: original(x) + 1 if is_wrong(x) and cures() else original(x)

    def wrap_input(original):
        return lambda x: original(x + 1)

    def state():
        return status()["both"]["state"]

    def reason():
        return status()["both"]["reason"]

    targets = [
        Target(wrap, "toy.first:f(x)"),
        Target(wrap, "toy.second:f(x)", "toy.moved:f(x)"),
        Target(wrap, "toy.extra:f(x)", optional=True),
        Target(wrap, "twin.first:f(x)"),
        Target(wrap_input, "toy.first:g(x)", innermost=True, optional=True),
    ]
    affected = {"toy": Releases("1.0", fixed_in="1.4"), "twin": Releases("1.0")}
    hooks.install([Fix("both", Damage.HANG, "", "", "", affected, [], targets)])
"""
FAULTY = "def f(x): return x"
RIGHT, STRANGE = (f"def f(x):\n    '{doc}'\n    return x" for doc in ("right", "strange"))
CHANGED = "def f(y): return y"


@pytest.fixture
def toys(sandbox):
    for name in ("toy", "twin"):
        sandbox.package(name, "1.2.0")
    for name in ("toy/first", "toy/second", "twin/first"):
        sandbox.write(f"{name}.py", FAULTY)
    sandbox.write("plugin.py", PLUGIN)
    return sandbox


@pytest.mark.parametrize("module", ["toy.second", "twin.first", "toy.extra"])
@pytest.mark.parametrize("source", [STRANGE, CHANGED])
def test_one_failure_fails_the_fix_and_stops_its_other_wrappers(toys, module, source):
    toys.write(f"{module.replace('.', '/')}.py", source)
    log = toys.run(f"""
        import plugin, toy.first, toy.second, twin.first, {module}
        assert toy.first.f(0) == 0
        assert plugin.state() == "failed" and {module!r} in plugin.reason()
    """)
    assert "both is not in force" in log and "cured" not in log


@pytest.mark.parametrize("strict", ["", "1"])
def test_target_replaced_before_the_first_hit_stops_the_others(toys, strict):
    code = "import plugin, toy.first, toy.second; toy.second.f = abs; assert toy.first.f(0) == 0"
    done = toys.python("-c", code, MCORE_FIXES_STRICT=strict)
    assert done.returncode == bool(strict) and "both is not in force" in done.stderr


def test_optional_target_may_be_absent_or_unloaded(toys):
    code = "import plugin, toy.first, toy.second; assert plugin.state() == 'applied'"
    assert toys.run(code) == ""
    for source in ("", FAULTY):
        toys.write("toy/extra.py", source)
        assert toys.run(code) == toys.run(f"import toy.extra; {code}") == ""


def test_a_fix_whose_targets_are_all_optional_waits_for_them(toys):
    toys.write("toy/extra.py", FAULTY)
    lone = "{'toy': affected['toy']}, [], targets[2:3])"
    toys.write("lone.py", PLUGIN.replace("affected, [], targets)", lone))
    toys.run("""
        import lone
        assert lone.state() == "waiting"
        import toy.extra
        assert lone.state() == "applied"
    """)


def test_required_target_is_waited_for(toys):
    toys.run("import plugin, toy.first; assert plugin.state() == 'waiting'")


def test_any_one_place_of_a_target_will_do(toys):
    (toys.folder / "toy/second.py").rename(toys.folder / "toy/moved.py")
    toys.run("import plugin, toy.first, toy.moved; assert plugin.state() == 'applied'")


def test_second_place_that_fails_is_not_hidden_by_the_first(toys):
    toys.write("toy/moved.py", STRANGE)
    toys.run("import plugin, toy.first, toy.second, toy.moved; assert plugin.state() == 'failed'")


def test_fix_that_was_stopped_stays_stopped_and_says_so(toys):
    toys.run("""
        import plugin, toy.first, toy.second
        ours, toy.second.f = toy.second.f, abs
        assert toy.first.f(0) == 0
        toy.second.f = ours
        assert plugin.state() == "failed" and toy.first.f(0) == 0
    """)


@pytest.mark.parametrize("asking", ["plugin.status()", "reports.write()"])
def test_asking_for_the_state_stops_no_fix(toys, asking):
    code = f"""
        import plugin, toy.first, toy.second
        from mcore_fixes.engine import reports
        ours, toy.second.f = toy.second.f, abs
        {asking}
        toy.second.f = ours
        assert toy.first.f(0) == 1
        toy.second.f = abs
        {asking}
        assert toy.first.f(0) == 1
        assert plugin.state() == "failed" and "go on acting" in plugin.reason()
    """
    toys.run(code, MCORE_FIXES_REPORT="reports")


def test_function_of_another_project_is_wrapped_only_for_a_release_with_the_bug(toys):
    toys.write("plugin.py", PLUGIN.replace(', "twin": Releases("1.0")', ""))
    toys.package("toy", "1.5.0")
    toys.package("checkout/toy", "1.2.0")
    for name in ("first", "second"):
        toys.write(f"checkout/toy/{name}.py", FAULTY)
    toys.run("""
        import sys, plugin, twin.first
        assert not hasattr(twin.first.f, "__wrapped__")
        sys.path.insert(0, "checkout")
        import toy.first, toy.second
        assert twin.first.f(0) == 1 and plugin.state() == "applied"
    """)


def test_next_hook_makes_up_for_a_bypassed_one(toys):
    toys.run("""
        import importlib.machinery, sys, plugin
        sys.meta_path.insert(0, importlib.machinery.PathFinder)
        import toy.first
        del sys.meta_path[0]
        import toy.second
        assert toy.first.f(0) == 1
    """)


def test_one_wrapper_among_right_functions_is_applied(toys):
    toys.write("toy/second.py", RIGHT)
    toys.write("twin/first.py", RIGHT)
    toys.run("import plugin, toy.first, toy.second, twin.first; assert plugin.state() == 'applied'")


def test_release_that_excuses_a_missing_target_gets_no_half_of_the_fix(toys):
    toys.package("toy", "1.4.0")
    toys.write("toy/second.py", CHANGED)
    (toys.folder / "twin/__init__.py").unlink()
    toys.run("""
        import plugin, toy.first, toy.second
        assert toy.first.f(0) == 0 and plugin.state() == "not needed"
    """)


@pytest.mark.parametrize(
    "replacement, state",
    [
        ("lambda x: right(x)", "not needed"),
        ("twin.first.f", "failed"),
        ("lambda x: x", "failed"),
    ],
)
def test_not_needed_is_revisited(toys, replacement, state):
    for name in ("toy/first", "toy/second", "twin/first"):
        toys.write(f"{name}.py", RIGHT)
    toys.run(f"""
        import plugin, toy.first, toy.second, twin.first
        assert plugin.state() == "not needed"
        right = toy.first.f
        toy.first.f = {replacement}
        assert plugin.state() == {state!r}
    """)


def test_inspection_that_raises_passes_the_call_on_and_says_so(toys):
    log = toys.run("""
        import plugin, toy.first, toy.second
        assert toy.first.f("text") == "text" and toy.first.f(0) == 1
        assert "The bug may be there" in plugin.reason()
    """)
    assert "did not understand" in log and "TypeError" in log


@pytest.mark.parametrize(
    "theirs, result",
    [
        ("lambda x: inner(10 * x)", 21),
        ("(lambda f: lambda x: f(10 * x))(inner)", 21),
        ("lambda x, f=inner: f(10 * x)", 21),
        ("wrapt.FunctionWrapper(inner, lambda f, _, a, k: f(10 * a[0]))", 21),
        ("functools.partial(inner)", None),
        ("lambda x: x", None),
    ],
)
def test_innermost_target_goes_beneath_earlier_wrappers(toys, theirs, result):
    toys.write("toy/first.py", f"{FAULTY}\ndef g(x): return x")
    toys.run(f"""
        import functools, wrapt, toy.first, toy.second
        inner = toy.first.g
        toy.first.g = {theirs}
        import plugin
        assert plugin.state() == {"applied" if result else "failed"!r}
        assert toy.first.g(2) == {result or 2}
    """)
