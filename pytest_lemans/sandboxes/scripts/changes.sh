# A sandbox's changes since it started, by its own tools. $transit is where they wait on their way out or in.
export LC_ALL=C
start=/var/lib/lemans/start

# Runs find with these arguments over all that can be written.
walk() {
    local roots=() point options
    while read -r _ point _ options _; do
        case $point/ in /proc/* | /sys/* | /dev/*) continue ;; esac
        [[ $options != rw* ]] || { printf -v point %b "${point//\\/\\0}"; roots+=("$point"); }
    done </proc/self/mounts
    find "${roots[@]}" -xdev \( -path /var/lib/lemans -o -path /proc -o -path /sys -o -path /dev \) -prune -o "$@" \
        2>/dev/null
}

# Each path behind a letter for its kind, so that a folder which became a file counts as gone.
listing() {
    walk -printf '%y%p\0' | sort -zu
}

note_start() {
    mkdir -p "$start" && : >"$start/time" && listing >"$start/files" && [[ -s $start/files ]] ||
        { echo "sealed grading needs GNU find and coreutils in the image. Add them, or set verifier.isolation."; exit 1; }
}

# pack_changes MOST_KILOBYTES. What lies in a folder that was moved is new, though its time of change is old.
pack_changes() {
    local status
    listing >"$start/now" && comm -z -23 "$start/files" "$start/now" | cut -z -c2- >"$transit/gone" || exit
    ulimit -c 0 -f "$1"
    { comm -z -13 "$start/files" "$start/now"; walk -cnewer "$start/time" -printf '%y%p\0'; } |
        cut -z -c3- | grep -zv '^$' | sort -zu |
        tar -cf "$transit/changes.tar" --numeric-owner --ignore-failed-read --no-recursion --null -T -
    status=$?
    # Status 1 is a file that changed while it was read.
    ((status <= 1))
}

unpack_changes() {
    tar -xpf "$transit/changes.tar" --numeric-owner && rm -rf "$transit"
}

# Only what lies in a real folder, so that no link leads elsewhere. A mount point is emptied.
remove_paths() {
    local path real=()
    for path; do
        cd -P -- "${path%/*}/" 2>/dev/null && [[ ${PWD%/} == "${path%/*}" ]] && real+=("$path")
    done
    cd / && ((${#real[@]})) || return 0
    printf '%s\0' "${real[@]}" | xargs -0 rm -rf -- 2>/dev/null || true
}
