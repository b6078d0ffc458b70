import pytest

from mcore_fixes.fix import Releases

MATHS = """
    def double(x, *, loud=False):
        "Twice x."
        return 2 * x - 1

    def negate(x):
        return x

    class Table:
        @staticmethod
        def one():
            return 0
"""
# Three fixes for the toy project, installed on import as the real ones are.
PLUGIN = """
    from mcore_fixes.engine import hooks, registry
    from mcore_fixes import projects, releases, status
    from mcore_fixes.fix import Damage, Fix, Releases, Target
    from mcore_fixes.engine.gate import should_fix

    projects.PROJECTS["toy"] = projects.Project("toy")
    releases.TESTED += [releases.Release("toy", version) for version in ("1.0.0", "1.5.0")]

    def add_one(original):
        def wrapper(*args, **kwargs):
            return original(*args, **kwargs) + should_fix("add-one", "It is one short.")
        return wrapper

    def flip(original):
        return lambda x: -original(x)

    def fix(id, target):
        affected = {"toy": Releases("1.0", fixed_in="1.4")}
        return Fix(id, Damage.HANG, "", "", "", affected, [], targets=[target])

    def state(id="add-one"):
        return status()[id]["state"]

    def reason(id="add-one"):
        return status()[id]["reason"]

    hooks.install([
        fix("add-one", Target(add_one, "toy.maths:double(x, *, loud)")),
        fix("flip-sign", Target(flip, "toy.maths:negate(x)")),
        fix("static", Target(add_one, "toy.maths:Table.one()")),
    ])
"""
BREAKAGES = {
    "renamed": ("def double", "def twice", "There is no toy.maths.double"),
    "positional": ("double(x,", "double(scale, x,", "unknown signature (scale, x, loud)"),
    "keyword": ("loud=", "quiet=", "unknown signature (x, quiet)"),
    "no function": ("def negate", "double = 3\n    def negate", "Wrapping toy.maths.double raised"),
}


@pytest.fixture
def toy(sandbox):
    sandbox.package("toy", "1.2.0")
    sandbox.write("toy/maths.py", MATHS)
    sandbox.write("toy/user.py", "from toy.maths import double, double as renamed")
    sandbox.write("plugin.py", PLUGIN)
    return sandbox


@pytest.mark.parametrize("imports", ["plugin, toy.user", "toy.user, plugin"])
def test_either_order_of_imports(toy, imports):
    toy.run(f"""
        import {imports}
        assert toy.maths.double(2) == toy.user.double(2) == toy.user.renamed(2) == 4
        assert toy.maths.Table.one() == toy.maths.Table().one() == 1
        assert plugin.state() == plugin.state("static") == "applied"
    """)


def test_waits_for_its_module(toy):
    toy.run("""
        import sys, plugin
        assert plugin.state() == "waiting" and "toy.maths" in plugin.reason()
        assert "toy" not in sys.modules
    """)


def test_alias_made_in_an_import_cycle(toy):
    toy.write("toy/maths.py", MATHS + "\n    import toy.user\n")
    toy.run("import plugin, toy.maths; assert toy.user.double(2) == 4")


def test_plugin_imported_in_the_middle_of_its_target(toy):
    toy.write("toy/maths.py", "\n    import plugin\n    early = plugin.state()" + MATHS)
    log = toy.run("""
        import toy.user, plugin
        assert toy.maths.early == "waiting"
        assert toy.user.double(2) == 4 and plugin.state() == "applied"
    """)
    assert "not in force" not in log


@pytest.mark.parametrize(
    "again",
    [
        "importlib.reload(plugin)",
        "importlib.reload(toy.maths)",
        "importlib.reload(toy.maths); importlib.reload(toy.maths)",
        "del sys.modules['toy.maths']; import toy.maths",
        "[sys.modules.pop(n) for n in list(sys.modules) if n.startswith(('mcore', 'plugin'))]",
    ],
)
def test_applies_once_whatever_is_loaded_again(toy, again):
    toy.run(f"""
        import importlib, sys, plugin, toy.user
        {again}
        import plugin
        assert toy.maths.double(2) == toy.user.double(2) == 4
        assert plugin.state() == "applied"
    """)


def test_replacement_is_a_plain_function_like_the_original(toy):
    toy.run("""
        import inspect, pickle, types, plugin
        from toy.maths import double
        assert type(double) is types.FunctionType
        assert str(inspect.signature(double)) == "(x, *, loud=False)"
        assert (double.__name__, double.__doc__) == ("double", "Twice x.")
        assert pickle.loads(pickle.dumps(double)) is double
        assert double.__wrapped__(2) == 3
    """)


def test_logs_one_line_when_it_first_acts(toy):
    assert toy.run("import plugin, toy.maths") == ""
    log = toy.run("import plugin, toy.maths; toy.maths.double(1); toy.maths.double(2)")
    assert log == "mcore-fixes: add-one: It is one short.\n"


@pytest.mark.parametrize(
    "replacement, state",
    [
        ("lambda x: 0", "failed"),
        ("ours.__wrapped__", "failed"),
        ("functools.wraps(ours)(lambda x: 0)", "failed"),
        ("functools.wraps(ours)(lambda x: ours(x))", "applied"),
        ("lambda x: ours(x)", "applied"),
        ("(lambda f: lambda x: f(x))(ours)", "applied"),
        ("(lambda f: lambda x: [f(y) for y in [x]][0])(lambda x: ours(x))", "applied"),
        ("lambda x, f=ours: f(x)", "applied"),
        ("lambda x, *, f=ours: f(x)", "applied"),
        ("functools.partial(ours, loud=True)", "applied"),
        ("functools.lru_cache(None)(ours)", "applied"),
        ("lambda x: saved['double'](x)", "applied"),
        ("lambda x: toy.maths.saved(x)", "applied"),
        ("Patcher(ours)", "applied"),
        ("Patcher(ours).__call__", "applied"),
        ("Patcher(abs)", "failed"),
        ("wrapt.FunctionWrapper(ours, lambda f, _, a, k: f(*a, **k))", "applied"),
    ],
)
def test_applied_means_in_force_now(toy, replacement, state):
    toy.run(f"""
        import functools, wrapt, plugin, toy.maths
        ours = toy.maths.saved = toy.maths.double
        saved = dict(double=ours)

        class Patcher:
            def __init__(self, inner):
                self.inner = inner

            def __call__(self, x):
                return self.inner(x)

        toy.maths.double = {replacement}
        assert plugin.state() == {state!r}
        assert ("replaced" in plugin.reason()) == {state == "failed"}
        toy.maths.double = ours
        assert plugin.state() == "applied"
    """)


def test_stub_in_place_of_the_module(toy):
    toy.run("""
        import sys, types, plugin
        sys.modules["toy.maths"] = types.ModuleType("toy.maths")
        assert plugin.state() == "failed"
    """)


def test_module_that_another_finder_loaded_is_made_up_for(toy):
    log = toy.run("""
        import importlib.machinery, sys, plugin
        sys.meta_path.insert(0, importlib.machinery.PathFinder)  # as typeguard and pytest do
        import toy.user
        assert plugin.state() == "failed" and "past the import hooks" in plugin.reason()
        assert toy.user.double(2) == 3, "asking for the state should change nothing"
        plugin.hooks.catch_up()  # as the next hook does, and Megatron's start
        assert plugin.state() == "applied" and "past the import hooks" in plugin.reason()
        assert toy.user.double(2) == 4
    """)
    assert "add-one: Its module was loaded past the import hooks" in log


def test_closure_in_place_before_the_import(toy):
    toy.run("""
        import toy.maths
        theirs = toy.maths.double
        toy.maths.double = lambda *args, **kwargs: 10 * theirs(*args, **kwargs)
        import plugin
        assert toy.maths.double(2) == 31 and plugin.state() == "applied"
    """)


@pytest.mark.parametrize("imports", ["plugin, toy.maths", "toy.maths, plugin"])
@pytest.mark.parametrize("breakage", BREAKAGES)
def test_failure_warns_and_spares_the_other_fixes(toy, breakage, imports):
    old, new, reason = BREAKAGES[breakage]
    toy.write("toy/maths.py", MATHS.replace(old, new))
    log = toy.run(f"""
        import {imports}
        assert plugin.state() == "failed" and {reason!r} in plugin.reason()
        assert toy.maths.negate(1) == -1
    """)
    assert log.count("add-one is not in force") == 1


def test_module_that_has_moved_is_a_failure(toy):
    (toy.folder / "toy/maths.py").unlink()
    log = toy.run("import plugin, toy; assert plugin.state() == 'failed'")
    assert "There is no module toy.maths" in log


def test_strict_error_gets_past_except_importerror_every_time(toy):
    toy.write("toy/maths.py", MATHS.replace("def double", "def twice"))
    code = """
        import plugin
        errors = []
        for attempt in range(2):
            try:
                try:
                    import toy.maths
                except ImportError:
                    pass
            except RuntimeError as error:
                errors.append(str(error))
        assert len(errors) == 2 and "add add-one to MCORE_FIXES_DISABLE" in errors[1], errors
    """
    toy.run(code, MCORE_FIXES_STRICT="1")
    toy.run("import plugin, toy.maths", MCORE_FIXES_STRICT="0")


def test_nothing_to_wrap_in_an_unaffected_release(toy):
    toy.package("toy", "1.4.0")
    toy.write("toy/maths.py", MATHS.replace("def double", "def twice"))
    code = "import plugin, toy.maths; assert plugin.state() == 'not needed'"
    assert toy.run(code, MCORE_FIXES_STRICT="1") == ""


@pytest.mark.parametrize(
    "version, included",
    [("1.1.9", False), ("1.2.0rc0", True), ("1.3.1", False), ("1.4.9", True), ("1.5.0", False)],
)
def test_range(version, included):
    releases = Releases("1.2", fixed_in="1.5", but=("1.3",))
    assert releases.include(version) == included
    assert str(releases) == "1.2 to 1.4, except 1.3"


@pytest.mark.parametrize(
    "version, metadata, origin, is_wrapped",
    [
        ("1.4.0", "1.4.0", None, False),
        ("1.4.0", None, None, True),  # a checkout
        ("1.4.0", "1.4.0+ab12cd3", None, True),
        ("1.4.0", "1.4.0", '{"url": "file:///src", "dir_info": {}}', True),
        ("1.4.0", "1.3.0", None, True),  # metadata of another install
        ("1.4.1", None, None, False),
        ("1.5.0", None, None, False),
    ],
)
def test_only_a_source_build_of_the_fixing_release_is_wrapped(
    toy, version, metadata, origin, is_wrapped
):
    toy.package("toy", version)
    if metadata:
        toy.write("toy-1.dist-info/METADATA", f"Name: toy\nVersion: {metadata}\n")
    if origin:
        toy.write("toy-1.dist-info/direct_url.json", origin)
    log = toy.run(f"""
        import plugin, toy.maths
        assert hasattr(toy.maths.double, "__wrapped__") == {is_wrapped}
        assert plugin.state() == {"applied" if is_wrapped else "not needed"!r}
        assert ("source build" in plugin.reason()) == {is_wrapped}
    """)
    assert log == ""


def test_status_needs_no_import(toy):
    """As when the folder that the plugin was loaded from has gone."""
    toy.run("""
        import builtins, plugin, toy.maths
        before = plugin.status()["add-one"]

        def refuse(name, *args, **kwargs):
            raise ImportError(name)

        builtins.__import__ = refuse
        plugin.projects.is_untested.cache_clear()
        assert plugin.status()["add-one"] == before
        plugin.projects.parse.cache_clear(), plugin.projects.minor.cache_clear()
        plugin.projects.is_untested.cache_clear()
        assert "ImportError" in plugin.reason()
    """)


def test_version_file_is_read_once(toy):
    toy.run("""
        import sys
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(args[0]))
        import plugin, toy.maths
        plugin.status()
        assert sum(str(path).endswith("toy/package_info.py") for path in opened) == 1
    """)


def test_older_release_is_left_alone(toy):
    toy.package("toy", "0.9.0")
    toy.run("""
        import plugin, toy.maths
        assert toy.maths.double(2) == 3 and plugin.state() == "not needed"
        assert "The bug may be there" in plugin.reason()
    """)


@pytest.mark.parametrize(
    "stated, state", [("MINOR = 0\nPRE_RELEASE = 'rc4'", "not needed"), ("MINOR = 0", "failed")]
)
def test_pre_release_that_lacks_the_module(toy, stated, state):
    toy.write("toy/package_info.py", f"MAJOR = 1\nPATCH = 0\n{stated}\n")
    (toy.folder / "toy/maths.py").unlink()
    code = f"import plugin, toy; assert plugin.state() == {state!r}"
    assert bool(toy.run(code)) == (state == "failed")


def test_release_without_source_files(toy):
    assert toy.python("-m", "compileall", "-b", "toy").returncode == 0
    for source in toy.folder.glob("toy/*.py"):
        source.unlink()
    toy.run("import plugin, toy.maths; assert toy.maths.double(2) == 4")
    (toy.folder / "toy/maths.pyc").unlink()
    toy.run("import plugin, toy; assert 'The bug may be there' in plugin.reason()")


def test_version_file_in_latin_1(toy):
    info = toy.folder / "toy/package_info.py"
    info.write_bytes(b"# coding: latin-1\n# Andr\xe9\n" + info.read_bytes())
    toy.run("import plugin, toy.maths; assert plugin.reason() == 'It wraps double.'")


def test_error_of_our_own_stays_in_the_hook_unless_strict(toy):
    toy.write("packaging.py", "boxes = 3")
    code = "import plugin, toy.maths; assert plugin.state() == 'failed'"
    assert "No module named 'packaging.version'" in toy.run(code)
    done = toy.python("-c", code, MCORE_FIXES_STRICT="1")
    assert "RuntimeError: mcore-fixes: add-one is not in force" in done.stderr


def test_harmless_line_does_not_silence_a_later_one(toy):
    log = toy.run("""
        import plugin, toy.maths
        for message in ("harmless", "grave", "harmless"):
            plugin.should_fix("add-one", message)
    """)
    assert log.count("harmless") == log.count("grave") == 1


def test_newer_release_is_wrapped_and_called_untested_while_upstream_has_no_fix(toy):
    toy.write("plugin.py", PLUGIN.replace(', fixed_in="1.4"', ""))
    toy.package("toy", "2.0.0")
    toy.run("""
        import plugin, toy.maths
        assert toy.maths.double(2) == 4 and "untested on toy 2.0.0" in plugin.reason()
    """)


def test_release_that_states_no_usable_version(toy):
    toy.write("toy/package_info.py", "MAJOR = 1\nMINOR = 2\nPATCH = 0\nPRE_RELEASE = 'ours'")
    toy.run("import plugin, toy.maths; assert toy.maths.double(2) == 4; plugin.status()")


@pytest.mark.parametrize(
    "typed, off",
    [
        ("add-one", ["add-one"]),
        (" ADD_one , Flip_Sign,", ["add-one", "flip-sign"]),
        ("All", ["add-one", "flip-sign"]),
        ("", []),
    ],
)
def test_disable(toy, typed, off):
    code = f"""
        import plugin, toy.maths
        assert [i for i in ("add-one", "flip-sign") if plugin.state(i) == "disabled"] == {off}
        assert toy.maths.double(2) == {3 if off else 4}
    """
    toy.run(code, MCORE_FIXES_DISABLE=typed)


def test_rebinding_wakes_no_lazy_module(toy):
    toy.run("""
        import sys, types, toy.user

        class Lazy(types.ModuleType):
            def __getattribute__(self, name):
                raise SystemExit("woken")

        sys.modules.update(lazy=Lazy("lazy"), blocked=None)
        import plugin
        del sys.modules["lazy"]
        assert toy.user.double(2) == 4
    """)
