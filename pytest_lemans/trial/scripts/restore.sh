# Copies the paths of `restore` between the workdir, where it runs, and numbered entries of a staging folder.
set -e
workdir=$(pwd -P)

# Prints each link that the path $1 passes through, and then where the path really lies.
trace() {
    local rest=$1 place=$workdir name target links=0
    while [[ $rest == */* ]]; do
        name=${rest%%/*} rest=${rest#*/}
        if [[ $name == .. ]]; then
            place=${place%/*}
        elif [[ -L $place/$name ]] && ((links++ < 40)); then
            printf '%s\0' "$place/$name"
            target=$(readlink "$place/$name")
            [[ $target != /* ]] || place=
            rest=$target/$rest
        elif [[ $name && $name != . ]]; then
            place+=/$name
        fi
    done
    printf '%s\0' "$place/$rest"
}

set_aside() {
    local staging=$1 number=0 path
    for path in "${@:2}"; do trace "$path"; done >"$staging/paths"
    while IFS= read -r -d '' path; do
        if [[ -e $path || -L $path ]]; then cp -a "$path" "$staging/$number"; fi
        number=$((number + 1))
    done <"$staging/paths"
}

# A link that the agent put above a path would send the restored copy elsewhere.
make_real_parents() {
    local rest=${1#/} parent=
    while [[ $rest == */* ]]; do
        parent+=/${rest%%/*}
        rest=${rest#*/}
        if [[ -L $parent || -e $parent && ! -d $parent ]]; then rm -f "$parent"; fi
        [[ -d $parent ]] || mkdir "$parent"
        [[ -w $parent && -x $parent ]] || chmod u+rwx "$parent" 2>/dev/null || true
    done
}

put_back() {
    local staging=$1 number=0 path name copy
    while IFS= read -r -d '' path; do
        copy=$staging/$number name=${path##*/} number=$((number + 1))
        make_real_parents "$path"
        # Such a link may be the system's, and read-only.
        [[ -L $path && -L $copy && $(readlink "$path") == "$(readlink "$copy")" ]] && continue
        rm -rf "$path" 2>/dev/null || { chmod -R u+rwX "$path" && rm -rf "$path"; }
        # Python would run bytecode left beside a restored module instead of the module.
        if [[ $name == *.py ]]; then
            [[ ! -d ${path%/*}/__pycache__ ]] || chmod u+rwx "${path%/*}/__pycache__"
            rm -f "${path%/*}/__pycache__/${name%.py}".*.pyc
        fi
        if [[ -e $copy || -L $copy ]]; then
            mv "$copy" "$path"
            find "$path" -exec touch -h {} +
        fi
    done <"$staging/paths"
}
