# Runs in an untouched container of the same image, which sees the other's files at $merged and its changes at $upper.
# Overlays mark a folder that was removed and made anew in ways that no tar file shows, so the two are compared.
shopt -s dotglob nullglob
export LC_ALL=C

gone_below() {
    local path
    local -A there=()
    for path in "$merged$1"/*; do there["/${path##*/}"]=1; done
    for path in "$1"/*; do
        if [[ ! ${there["/${path##*/}"]} ]]; then printf '%s\0' "$path"; fi
    done
    for path in "$upper$1"/*; do
        path=${path#"$upper"}
        [[ -d $path && ! -L $path && $path != /lemans && ${there["/${path##*/}"]} ]] || continue
        if [[ -d $upper$path && ! -L $upper$path ]]; then gone_below "$path"; else printf '%s\0' "$path"; fi
    done
}

list_gone() {
    [[ -d $merged/proc && -r $upper ]] || { echo "the container's folders cannot be seen" >&2; return 1; }
    gone_below ''
}
