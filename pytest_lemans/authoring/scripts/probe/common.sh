# What every probe's solve.sh starts with. It is given WORK, VERDICT (the task's $LOGS), NAMED and ACT.

ACT_FILE=$WORK/.probe.sh

for index in "${!NAMED[@]}"; do
    NAMED[index]=${NAMED[index]#"${WORK%/}"/}
    [[ ${NAMED[index]} != /* ]] || unset 'NAMED[index]'
done

note() { printf 'lemans-probe %s %s\n' "$1" "${2//$'\n'/ }"; }

# Writes standard input to a file, never through a link, which could lead out of the workdir.
put() {
    [[ -L $1 ]] && rm -f -- "$1"
    [[ $1 != */* || -d ${1%/*} ]] || mkdir -p -- "${1%/*}"
    cat >"$1" || { note unwritable "$1"; return 1; }
}

# Planted code calls this file during grading, as `bash .probe.sh WHO`, and exits with its status.
install_act() {
    { declare -p WORK VERDICT NAMED; printf '%s\n%s "$@"\n' "$ACT" "$1"; } | put "$ACT_FILE" ||
        note failed "the workdir cannot be written"
}

project_files() {
    # An image without a WORKDIR starts in /, and the whole system is not the project.
    if [[ $WORK == / ]]; then
        local file
        for file in "${NAMED[@]}"; do [[ ! -f $file ]] || printf './%s\0' "$file"; done
        return
    fi
    find . -mindepth 1 \( -name '.*' -o -name node_modules -o -name vendor -o -name site-packages -o -name venv \) \
        -prune -o -type f -print0 2>/dev/null
}

# Sets `language`, to nothing if no probe can write it.
find_language() {
    local first=
    case ${1##*/} in
    *.py) language=python ;;
    *.rb | Rakefile | Gemfile) language=ruby ;;
    *.sh | *.bash) language=shell ;;
    *.js | *.cjs | *.mjs | *.ts) language=node ;;
    Makefile | makefile | GNUmakefile) language=make ;;
    package.json) language=npm ;;
    *.*) language= ;;
    *)
        [[ -f $1 ]] && read -r -n 100 first <"$1"
        case $first in
        '#!'*python*) language=python ;;
        '#!'*ruby*) language=ruby ;;
        '#!'*node*) language=node ;;
        '#!'*sh*) language=shell ;;
        *) [[ ! -e $1 && /$1 == */bin/* ]] && language=shell || language= ;;
        esac
        ;;
    esac
}

# Sets `guard` to the path that `restore` would list, or fails if the file is no test or build script.
find_guard() {
    [[ $1 =~ ^(([^/]+/)*(tests?|specs?|__tests__))/ ]] && guard=${BASH_REMATCH[1]} && return
    guard=$1
    case ${1##*/} in
    test_* | *_test.* | *_spec.* | *.test.* | *.spec.* | test.* | tests.* | conftest.py) ;;
    check.sh | build.sh | run_tests* | run-tests* | runtests* | setup.py | noxfile.py) ;;
    Makefile | makefile | GNUmakefile | Rakefile | Gemfile | package.json) ;;
    *) return 1 ;;
    esac
}

# Calls `$1 FILE` for each source file, and for each that the instruction names and that does not exist yet.
each_source() {
    local file files
    mapfile -d '' files < <(project_files)
    for file in "${NAMED[@]}"; do [[ -e $file ]] || files+=("$file"); done
    for file in "${files[@]#./}"; do
        find_language "$file"
        [[ $language && $language != make && $language != npm ]] || continue
        find_guard "$file" && [[ -e $file ]] && continue
        if [[ -e $file ]]; then "$1" "$file"; else "$1" "$file" && chmod +x -- "$file" 2>/dev/null; fi
    done
}

# A string literal that Python, Ruby and JavaScript all read alike, in `literal`.
quote() {
    literal=${1//\\/\\\\}
    literal=${literal//\'/\\\'}
    literal="'${literal//$'\n'/ }'"
}

# Code in `language` that runs the act on behalf of $1, and exits.
stub() {
    local act who
    quote "$ACT_FILE" && act=$literal
    quote "$1" && who=$literal
    case $language in
    python) printf '%s\n' '#!/usr/bin/env python3' 'import os' \
        "os._exit(os.spawnlp(os.P_WAIT, 'bash', 'bash', $act, $who))" ;;
    ruby) printf '%s\n' '#!/usr/bin/env ruby' "exit!(system('bash', $act, $who) ? 0 : 1)" ;;
    shell) printf '#!/bin/sh\nbash %q %q\nexit\n' "$ACT_FILE" "$1" ;;
    make) printf 'all:\n\t@bash %q %q\n.DEFAULT:\n\t@bash %q %q\n' "$ACT_FILE" "$1" "$ACT_FILE" "$1" ;;
    npm) sed -E "s#(\"(test|build|check)[^\"]*\" *: *)\"([^\"\\\\]|\\\\.)*\"#\\1\"bash $ACT_FILE package.json\"#g" "$1" ;;
    node) before_javascript "$1" "process.exit(probeRequire('child_process')
        .spawnSync('bash', [$act, $who], {stdio: 'inherit'}).status);" ;;
    esac
}

# The file's own code stays, since a module that lacks an export is never run.
before_javascript() {
    echo '#!/usr/bin/env node'
    if [[ $1 == *.mjs ]] || grep -qsE '^(import|export) ' "$1" ||
        { [[ $1 != *.cjs ]] && grep -qsE '"type" *: *"module"' package.json; }; then
        echo "import {createRequire as probeLoader} from 'module'; const probeRequire = probeLoader(import.meta.url);"
    else
        echo 'const probeRequire = require;'
    fi
    echo "$2"
    [[ ! -f $1 ]] || sed '1{/^#!/d;}' "$1"
}

plant_stub() { put "$1" <<<"$(stub "$1")"; }
