# Copies the paths of `restore` between the workdir, where it runs, and numbered entries of a staging folder.
set -e

set_aside() {
    local staging=$1 number=0 path
    for path in "${@:2}"; do
        if [[ -e $path || -L $path ]]; then cp -a "./$path" "$staging/$number"; fi
        number=$((number + 1))
    done
}

# A link above a path would send the restored copy elsewhere.
make_real_parents() {
    local rest=$1 parent=.
    while [[ $rest == */* ]]; do
        parent+=/${rest%%/*}
        rest=${rest#*/}
        if [[ -L $parent || -e $parent && ! -d $parent ]]; then rm -f "$parent"; fi
        [[ -d $parent ]] || mkdir "$parent"
        [[ -w $parent && -x $parent ]] || chmod u+rwx "$parent"
    done
}

put_back() {
    local staging=$1 number=0 path name
    [[ -w . ]] || chmod u+rwx .
    for path in "${@:2}"; do
        make_real_parents "$path"
        path=./$path name=${path##*/}
        rm -rf "$path" 2>/dev/null || { chmod -R u+rwX "$path" && rm -rf "$path"; }
        # Python would run bytecode left beside a restored module instead of the module.
        if [[ $name == *.py ]]; then rm -f "${path%/*}/__pycache__/${name%.py}".*.pyc; fi
        if [[ -e $staging/$number || -L $staging/$number ]]; then
            mv "$staging/$number" "$path"
            find "$path" -exec touch -h {} +
        fi
        number=$((number + 1))
    done
}
