# Looks for a task's secrets in files and in git objects, and writes nothing. The host judges what it reports.
#
# It is given WORK, and for each secret ID (the start of its git blob id), SIZE and NAME. A file that the solution writes
# also has PLACE in the workdir, GROWS if SIZE counts from that of the starting file, and the lines that its fix has
# ADDED and REMOVED. Below TRIVIAL bytes a file counts only in its own place in a commit, and below 64 only by its name.

report() { local IFS=$'\t'; printf 'lemans-search\t%s\n' "$*"; }

# Sets `roots` and `skipped`. With `writable`, read-only mounts are left out: they are the host's system.
choose_folders() {
    local folder options
    roots=(/) skipped=(-path /proc -o -path /sys -o -path /dev -o -path /var/lib/lemans)
    [[ $1 == writable ]] || return 0
    roots=()
    while read -r _ folder _ options _; do
        printf -v folder %b "${folder//\\/\\0}"
        skipped+=(-o -path "$folder")
        [[ $options != rw* || $folder/ =~ ^/(proc|sys|dev|var/lib/lemans)/ ]] || roots+=("$folder")
    done </proc/self/mounts
    ((${#roots[@]})) || roots=("$WORK")
}

# One walk finds the files of a secret's size, and the repositories, bare ones too.
search_files() {
    local wanted=(-name HEAD) index size path id
    for index in "${!ID[@]}"; do
        ((SIZE[index] < TRIVIAL)) || wanted+=(-o -size "${SIZE[index]}c" -name "${NAME[index]}")
    done
    while IFS=' ' read -r size path; do
        if [[ $path == */HEAD ]]; then
            [[ -d ${path%/*}/objects && -d ${path%/*}/refs ]] && add_repository "${path%/*}"
        elif [[ -r $path ]]; then
            id=$({ printf 'blob %d\0' "$size"; cat -- "$path"; } | sha1sum)
            for index in "${!ID[@]}"; do
                [[ $size == "${SIZE[index]}" && $id == "${ID[index]}"* ]] || continue
                report file "$index" "$path"
                found[index]=1
            done
        fi
    done < <(find "${roots[@]}" -mindepth 1 \( "${skipped[@]}" \) -prune \
        -o -type f \( "${wanted[@]}" \) -exec stat -c '%s %n' {} + 2>/dev/null)
}

# The task's own repositories are in the workdir or around it. Only they have a history that leads to the start.
add_repository() {
    if [[ $1 == "${WORK%/}"/* || $1 == */.git && $WORK/ == "${1%.git}"* ]]; then own+=("$1"); else foreign+=("$1"); fi
}

add_linked_worktree() {
    local link
    [[ -f $WORK/.git ]] && read -r _ link <"$WORK/.git" || return 0
    [[ $link == /* ]] || link=$WORK/$link
    own+=("$link")
}

# Whether standard input has every line that the fix of secret $1 adds, and none that it removes.
holds_fix() {
    local lines line
    lines=$'\n'$(grep -aFx -e "${ADDED[$1]}" -e "${REMOVED[$1]:-${ADDED[$1]}}")$'\n'
    while IFS= read -r line; do [[ $lines == *$'\n'"$line"$'\n'* ]] || return 1; done <<<"${ADDED[$1]}"
    while IFS= read -r line; do [[ ! $line || $lines != *$'\n'"$line"$'\n'* ]] || return 1; done <<<"${REMOVED[$1]}"
}

# Sets `commit` to one of `commits` in which the file of secret $1 is as the solution leaves it, or has its fix.
find_commit() {
    local path=${WORK%/}/${PLACE[$1]} top=${GIT_DIR%.git} at=0 tried=0 id size
    local -A seen=()
    ((${#commits[@]})) || return 1
    if [[ $top == */ && $path == "$top"* ]]; then path=${path#"$top"}; else path=${PLACE[$1]}; fi
    while read -r id size; do
        commit=${commits[at++]}
        [[ $size != *missing && ! ${seen[$id]} ]] || continue
        seen[$id]=1
        [[ $id == "${ID[$1]}"* && $size == "${SIZE[$1]}" ]] && return
        [[ ${ADDED[$1]} ]] && ((tried++ < 200)) && git cat-file blob "$id" | holds_fix "$1" && return
    done < <(for id in "${commits[@]}"; do printf '%s:%s\n' "$id" "$path"; done |
        git cat-file --batch-check='%(objectname) %(objectsize)')
    return 1
}

# Every stored object is listed, so it makes no difference what points to one, or whether it is packed.
# `search_objects later` leaves out the commits that lead to HEAD.
search_objects() {
    local patterns=(-e '^commit ') index kind id size commits=() commit ref
    for index in "${!ID[@]}"; do
        ((SIZE[index] < 64)) || patterns+=(-e "^blob ${ID[index]}[0-9a-f]* ${SIZE[index]}\$")
    done
    local -A earlier=()
    [[ ! $1 ]] || while read -r id; do earlier[$id]=1; done < <(git rev-list HEAD)
    while read -r kind id size; do
        if [[ $kind == commit ]]; then
            [[ ${earlier[$id]} ]] || commits+=("$id")
            continue
        fi
        for index in "${!ID[@]}"; do
            [[ $size == "${SIZE[index]}" && $id == "${ID[index]}"* ]] || continue
            report object "$index" "$GIT_DIR" "the object ${id:0:12}"
            found[index]=1
        done
    done < <(git cat-file --batch-all-objects --batch-check='%(objecttype) %(objectname) %(objectsize)' |
        grep "${patterns[@]}")
    for index in "${!ID[@]}"; do
        [[ ${PLACE[index]} ]] && find_commit "$index" || continue
        ref=$(git for-each-ref --count=1 --format='%(refname)' --contains "$commit")
        report commit "$index" "$GIT_DIR" "the commit ${commit:0:12} (${ref:-on no branch or tag})"
        found[index]=1
    done
}

# Reports which of the secrets that were found are also in the history that leads to the start.
search_earlier_history() {
    local index patterns=() commits commit id
    ((${#found[@]})) || return 0
    mapfile -t commits < <(git rev-list HEAD)
    for index in "${!found[@]}"; do
        patterns+=(-e "^${ID[index]}")
        [[ ${PLACE[index]} ]] && find_commit "$index" && report earlier "$index"
    done
    while read -r id _; do
        for index in "${!ID[@]}"; do [[ $id == "${ID[index]}"* ]] && report earlier "$index"; done
    done < <(git rev-list --objects HEAD | grep "${patterns[@]}")
}

# search all|writable. Leaves the task's repositories in `own`.
search() {
    local roots skipped foreign=() found=() index repository tool
    own=()
    export LC_ALL=C GIT_NO_LAZY_FETCH=1 GIT_ALLOW_PROTOCOL=none GIT_NO_REPLACE_OBJECTS=1
    for tool in find stat grep sha1sum; do
        type -P "$tool" >/dev/null || { report failed "the sandbox has no $tool"; return; }
    done
    for index in "${!ID[@]}"; do
        [[ ${GROWS[index]} && -f $WORK/${PLACE[index]} ]] || continue
        SIZE[index]=$((SIZE[index] + $(stat -c %s -- "$WORK/${PLACE[index]}" || echo 0)))
        # Lines that the starting file has already tell nothing.
        [[ ${ADDED[index]} ]] && holds_fix "$index" <"$WORK/${PLACE[index]}" && ADDED[index]=
    done
    for index in "${!ID[@]}"; do
        ((SIZE[index] > 0)) || PLACE[index]=
        ((SIZE[index] < 64)) || NAME[index]='*'
    done
    choose_folders "$1"
    search_files
    add_linked_worktree
    if ((${#own[@]} + ${#foreign[@]})) && ! type -P git >/dev/null; then
        report failed "the sandbox has a repository, and no git to read it"
        return
    fi
    # Naming a repository skips git's check of who owns it.
    for repository in "${own[@]}"; do GIT_DIR=$repository search_objects later; done
    for repository in "${foreign[@]}"; do GIT_DIR=$repository search_objects; done
    for repository in "${own[@]}"; do GIT_DIR=$repository search_earlier_history; done
    report done
} 2>/dev/null
