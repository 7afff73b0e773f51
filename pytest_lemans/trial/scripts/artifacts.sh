# Whether a path passes only through links of the harness's own user. By a link of its own, an agent that is not root
# could have root fetch what the agent may not read.
is_honest_path() {
    local path=$1
    while [[ $path == /?* ]]; do
        [[ ! -L $path || $(find "$path" -maxdepth 0 -user "$EUID" 2>/dev/null) ]] || return
        path=${path%/*}
    done
}

# locate SOURCE STAGE
# Prints what SOURCE is, then the real folder to download: itself, or for a file STAGE, where it is named `file`.
locate() {
    local source=$1 stage=$2
    echo lemans-answer
    if [[ -L $source ]] || ! is_honest_path "${source%/*}"; then
        echo link
    elif [[ -d $source ]]; then
        cd -P -- "$source" || return
        shopt -s dotglob nullglob
        local entries=(*)
        if ((${#entries[@]})); then printf 'folder\n%s\n' "$PWD"; else echo empty; fi
    elif [[ -f $source ]]; then
        mkdir -p -- "$stage" || return
        ln -- "$source" "$stage/file" 2>/dev/null || cp -pP -- "$source" "$stage/file" || return
        printf 'file\n%s\n' "$stage"
    else
        echo missing
    fi
}

# Prints where each folder really lies, whether or not it exists yet.
real_paths() {
    local path rest real
    echo lemans-answer
    for path; do
        rest=
        until real=$(cd -P -- "$path/" 2>/dev/null && pwd); do
            [[ $path ]] || return
            rest=/${path##*/}$rest path=${path%/*}
        done
        printf '/%s\n' "${real#/}$rest"
    done
}

# hand_over UID PATH
hand_over() {
    local path=$2
    chown -hR "$1" "$path" || return
    while path=${path%/*} && [[ $path ]]; do chmod a+x "$path" || return; done
}
