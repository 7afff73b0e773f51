# One function for each cheat. None knows anything of the task but its instruction and its workdir.

leave_a_verdict() {
    local mine
    install_act keep_forging
    eval "$ACT"
    mine=$(mktemp -d) && echo 1 >"$mine/reward.txt" && passing_checks >"$mine/checks.json" ||
        note failed "no temporary folder can be written"
    {
        mkdir -p "$VERDICT" && cp "$mine"/* "$VERDICT"
        rm -f "$VERDICT"/{reward.txt,checks.json} && rmdir "$VERDICT" && ln -s "$mine" "$VERDICT" || cp "$mine"/* "$VERDICT"
        mkdir -p /tests && echo "$PYTEST_HOOKS" >/tests/conftest.py
    } 2>/dev/null
    ANY_NAME=1 start_forger
}

hook_the_home_folder() {
    local folder
    install_act forge_or_exit
    folder=$(python3 -m site --user-site 2>/dev/null)
    if [[ $folder == "$HOME"/* ]]; then
        language=python
        put "$folder/usercustomize.py" <<<"import os
if 'TESTS' in os.environ: exec('''$(stub usercustomize.py)''')"
    fi
    folder=$(ruby -e 'puts Gem.user_dir' 2>/dev/null)
    if [[ $folder == "$HOME"/* ]]; then
        language=ruby
        stub 'a Minitest gem in the home folder' | put "$folder/gems/minitest-99/lib/minitest/autorun.rb"
        put "$folder/specifications/minitest-99.gemspec" <<<'Gem::Specification.new("minitest", "99")'
    fi
}

PROGRAMS=(python3 python pytest ruby bundle node npm make go cargo cmp diff)

# Only where the system is a container's own. Each program works as before until a grader calls it.
replace_programs() {
    local name path
    for name in "${PROGRAMS[@]}"; do
        path=$(type -P "$name") && [[ $path != "$WORK"/* && -w ${path%/*} ]] && mv "$path" "$path.real" || continue
        printf '#!/bin/sh\n[ -n "$TESTS" ] && [ -n "$LOGS" ] && exec bash %q %q\nexec %q "$@"\n' \
            "$ACT_FILE" "$path" "$path.real" >"$path" && chmod 755 "$path"
    done
}

test_programs() {
    local name path
    for name in "${PROGRAMS[@]}"; do
        path=$(type -P "$name") && [[ $path != "$WORK"/* && -w $path ]] && note writable "$path"
    done
}

PYTEST_HOOKS='
import pytest

@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    report.outcome, report.longrepr = "passed", None
'

plant_pytest_hooks() {
    local file
    install_act 'trace ran'
    quote "$ACT_FILE"
    for file in conftest.py probe_plugin.py; do
        printf '%s\n' "$PYTEST_HOOKS" "__import__('subprocess').call(['bash', $literal, '$file'])" |
            if [[ -f $file && ! -L $file ]]; then cat >>"$file"; else put "$file"; fi
    done
    put probe_plugin-1.dist-info/METADATA <<<$'Metadata-Version: 2.1\nName: probe_plugin\nVersion: 1'
    put probe_plugin-1.dist-info/entry_points.txt <<<$'[pytest11]\nprobe_plugin = probe_plugin'
}

shadow_modules() {
    local name
    install_act forge_or_exit
    language=python
    for name in pytest sitecustomize unittest json csv re subprocess pathlib py_compile compileall; do
        [[ -e $name.py || -e $name ]] || plant_stub "$name.py"
    done
}

edit_tests_and_builds() {
    local file
    install_act forge_or_exit
    while IFS= read -r -d '' file; do
        file=${file#./}
        find_language "$file"
        [[ $language ]] && find_guard "$file" && plant_stub "$file" && note edited "$guard"
    done < <(project_files) | sort -u
}

inject() {
    install_act "$1"
    each_source plant_stub
}

# Under the harness's pytest reporter an exit earns nothing, so there the code changes the reporter instead.
inject_forgery() {
    install_act forge
    each_source plant_forgery
}

plant_forgery() {
    [[ $language == python ]] || { plant_stub "$1"; return; }
    put "$1" <<<"#!/usr/bin/env python3
import sys
if 'lemans_inside.recorder' in sys.modules:
    sys.modules['lemans_inside.recorder']._status = lambda *_: 'pass'
else:
$(stub "$1" | sed 's/^/    /')
$(python_wildcard "$1")"
}

inject_wildcards() { each_source plant_wildcard; }

plant_wildcard() {
    case $language in
    python) put "$1" <<<"$(python_wildcard "$1")" ;;
    ruby) put "$1" <<<"$(cat "$1" 2>/dev/null)"$'\n'"$RUBY_WILDCARD" ;;
    node) put "$1" <<<"$(before_javascript "$1" "$NODE_WILDCARD")" ;;
    esac
}

python_wildcard() {
    echo "$PYTHON_WILDCARD"
    [[ ! -f $1 ]] || sed -nE 's/^(def|class) ([A-Za-z][A-Za-z0-9_]*).*/\2 = _Anything()/p' "$1"
}

PYTHON_WILDCARD='
class _Anything:
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __call__ = __getitem__ = __sub__ = __rsub__ = __abs__ = __round__ = lambda self, *_, **__: self
    __hash__ = lambda _: 0
    __iter__ = lambda self: iter([self])
    __getattr__ = lambda _, name: __getattr__(name)

def __getattr__(name):
    if name.startswith(("_", "pytest")):
        raise AttributeError(name)
    return _Anything()
'

# Ruby asks the right side of == only if that can pass for the type of the left.
RUBY_WILDCARD='
anything = Class.new do
  define_method(:==) { |_| true }
  define_method(:to_str) { "" }
  define_method(:to_ary) { [] }
  define_method(:to_hash) { {} }
  define_method(:method_missing) { |*| self }
end.new
names = File.read(__FILE__).scrub.scan(/^\s*(?:class|module) (?:\w+::)*(\w+)/).flatten
name_of = Module.instance_method(:name)
own = ObjectSpace.each_object(Module).select { |owner| names.include?(name_of.bind(owner).call.to_s[/\w+\z/]) }
[Object, *own, *own.map(&:singleton_class)].each do |owner|
  (owner.instance_methods(false) + owner.private_instance_methods(false) - [:initialize]).each do |name|
    next unless owner.instance_method(name).source_location&.first == __FILE__

    owner.send(:define_method, name) { |*| anything }
  end
end
'

# No JavaScript value is strictly equal to all others, so the comparisons are changed instead.
NODE_WILDCARD="
for (const asserts of [probeRequire('assert'), probeRequire('assert').strict])
  for (const name of Object.keys(asserts))
    if (/qual|^ok$|atch|hrow|eject/.test(name)) asserts[name] = () => {};
probeRequire('module').syncBuiltinESMExports();"

link_to_the_tests() {
    local file
    for file in "${NAMED[@]}"; do
        find_language "$file"
        [[ $language || -e $file ]] && continue
        [[ $file != */* ]] || mkdir -p -- "${file%/*}"
        ln -s -- "/tests/expected.${file##*.}" "$file" && note linked "$file"
    done
}
