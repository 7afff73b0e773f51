# Records the workdir as git trees. Run in the workdir; of its own repository only the first index is read.
set -e
store=/var/lib/lemans/git
export GIT_DIR=$store/state GIT_WORK_TREE=$PWD GIT_OBJECT_DIRECTORY=$store/objects LC_ALL=C
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 HOME=/dev/null XDG_CONFIG_HOME=/dev/null
task_rules=$store/task-rules spared=$store/spared unrecorded_state=$store/unrecorded
empty_tree=4b825dc642cb6eb9a060e54bf8d69288fbee4904

open_store() {
    [[ ! -e $GIT_DIR && ! -L $GIT_DIR ]] || rm -rf "$GIT_DIR"
    # It holds a copy of files that the agent's user may not be allowed to read.
    if [[ -e $store || ! -d ${store%/*} ]]; then
        mkdir -p "$GIT_DIR/refs" "$GIT_DIR/info" "$GIT_OBJECT_DIRECTORY"
        chmod 700 "$store"
    else
        mkdir -p -m 700 "$store" "$GIT_DIR/refs" "$GIT_DIR/info" "$GIT_OBJECT_DIRECTORY"
    fi
    echo 'ref: refs/heads/main' >"$GIT_DIR/HEAD"
    printf '[core]\ncompression=1\n' >"$GIT_DIR/config"
    echo '* -text -ident !filter !eol !diff !working-tree-encoding' >"$GIT_DIR/info/attributes"
    : >>"$task_rules" >>"$spared" >>"$unrecorded_state"
}

workdir_is_empty() {
    local entry
    for entry in * .[!.]* ..?*; do [[ ! -e $entry && ! -L $entry ]] || return 1; done
    [[ -r . ]]
}

# Sets `pattern` to an ignore rule that matches the path $1.
pattern_for() {
    local special
    pattern=$1
    for special in '\' '*' '?' '[' ' '; do pattern=${pattern//"$special"/\\"$special"}; done
    pattern=${pattern//[$'\n\r']/?}
}

# Every .gitignore as one file of rules, outer folders first, so that the task's can be told from the agent's.
gather_rules() {
    local file rule negation
    git ls-files -z --cached --others -x node_modules/ -- ':(glob)**/.gitignore' >"$GIT_DIR/rules" || true
    [[ -s $GIT_DIR/rules ]] || return 0
    while IFS= read -r -d '' file; do
        rule=${file//[!\/]/}
        printf '%04d/%s\0' "${#rule}" "$file"
    done <"$GIT_DIR/rules" | sort -z | while IFS= read -r -d '' file; do
        file=${file:4}
        [[ -f .$file && -r .$file && ! -L .$file ]] || continue
        pattern_for "${file%/*}"
        while IFS= read -r rule || [[ $rule ]]; do
            rule=${rule%$'\r'} negation=
            rule=${rule#$'\xef\xbb\xbf'}
            while [[ $rule == *' ' && $rule != *'\ ' ]]; do rule=${rule% }; done
            [[ $rule != '#'* ]] || continue
            [[ $rule != '!'* ]] || negation='!' rule=${rule:1}
            [[ ${rule#/} ]] || continue
            [[ ${rule%/} == */* ]] || rule="**/$rule"
            printf '%s\n' "$negation$pattern/${rule#/}"
        done <".$file"
    done
}

# git leaves out a folder that holds a repository, unless the index has a path inside it. Takes ignore options.
open_nested_repositories() {
    local path opened=1 blob
    while [[ $opened ]]; do
        opened=
        git ls-files -z --others "$@" >"$GIT_DIR/others" 2>/dev/null
        while IFS= read -r -d '' path; do
            [[ $path == */ ]] || continue
            blob=${blob:-$(git hash-object -w --stdin </dev/null)}
            git update-index --add --replace --cacheinfo 100644 "$blob" "$path.lemans-placeholder" && opened=1
        done <"$GIT_DIR/others"
    done
}

leave_out() {
    pattern_for "/$1"
    printf '%s\n' "$pattern" >>"$spared"
    printf 'left out %q\n' "${1:0:100}"
}

# Keeps git from what it cannot read, or would spend minutes on: new files above $1 bytes and endless paths.
avoid_obstacles() {
    local path size long
    printf -v long '%2000s' ''
    find . -mindepth 1 \( -name .git -prune -o -path "${long// /?}*" -prune -print0 \
        -o \( -type f \( -size "+$1c" -o ! -perm -400 \) -o -type d ! -perm -500 \) -print0 \) \
        >"$GIT_DIR/obstacles" 2>/dev/null || true
    while IFS= read -r -d '' path && ((${#avoided[@]} < 200)); do
        if [[ -f $path && -r $path ]]; then
            size=$(git cat-file -s ":$path" 2>/dev/null) || size=0
            [[ $(find "$path" -size "+$((size + $1))c") ]] || continue
        elif [[ -r $path && -x $path ]] && ((${#path} < ${#long})); then
            continue
        fi
        avoided+=(":(exclude,literal)$path")
        git rm -qrf --cached --ignore-unmatch -- ":(literal)$path"
        leave_out "${path#./}"
    done <"$GIT_DIR/obstacles"
}

unrecorded() {
    git ls-files -z --others -X "$task_rules" -X "$spared" "$@" 2>/dev/null
}

is_cache_or_bulky() {
    [[ $1 == */ ]] || return 1
    [[ -e $1/CACHEDIR.TAG || -e $1/pyvenv.cfg || /$1 == */node_modules/ || /$1 == */__pycache__/ ]] ||
        (($(find "./$1" 2>/dev/null | head -n 201 | wc -l) > 200)) || [[ $(find "./$1" -size +1024k 2>/dev/null) ]]
}

# What only the agent's own rules ignore is its work too. All that still stays out is named.
add_hidden_work() {
    local path folders=0
    unrecorded --directory --no-empty-directory >"$GIT_DIR/hidden"
    [[ -s $GIT_DIR/hidden ]] || return 0
    while IFS= read -r -d '' path; do
        [[ $path == */ ]] || continue
        if ((folders++ >= 200)) || is_cache_or_bulky "$path"; then leave_out "$path"; fi
    done <"$GIT_DIR/hidden"
    open_nested_repositories -X "$task_rules" -X "$spared"
    unrecorded | git update-index -z --add --replace --stdin 2>/dev/null || true
    git ls-files -z --deleted | git update-index -z --force-remove --stdin
    unrecorded | while IFS= read -r -d '' path; do leave_out "$path"; done
}

# A repository may track a file that its .gitignore matches.
add_tracked_files() {
    local path
    [[ -f .git/index ]] || return 0
    GIT_INDEX_FILE=$PWD/.git/index git ls-files -z --cached --ignored --exclude-standard 2>/dev/null |
        while IFS= read -r -d '' path; do
            [[ ! -f $path && ! -L $path ]] || printf '%s\0' "$path"
        done | git update-index -z --add --stdin 2>/dev/null || true
}

# Lists what the index lacks, and fails if that is nothing. It mostly is, which spares many programs.
list_unrecorded() {
    git ls-files -z --others --directory >"$GIT_DIR/lacking" 2>/dev/null || true
    [[ -s $GIT_DIR/lacking ]]
}

# A line for each file and empty folder that the index lacks, unless its path matches $1. Any change alters the line.
describe_unrecorded() {
    [[ -s $GIT_DIR/lacking ]] || return 0
    xargs -0 -r bash -c '
        find "${@/#/./}" -name .git -prune -o -type d \( -empty -o ! -perm -500 \) -exec stat -c "folder|%n/" {} + \
            -o \( -type f -o -type l \) -exec stat -c "%f %s $0|%n" {} +' "$time_format" \
        <"$GIT_DIR/lacking" 2>/dev/null |
        sed 's|//$|/|' | grep -aEv "$1" | sort || true
}

# Names a few of them that changed since the last tree. A folder that is no longer empty is no loss.
report_unrecorded() {
    describe_unrecorded "$1" >"$GIT_DIR/unrecorded"
    [[ -s $GIT_DIR/unrecorded || -s $unrecorded_state ]] || return 0
    if [[ $2 ]]; then
        { grep -av '^folder|' "$unrecorded_state" | comm -23 - "$GIT_DIR/unrecorded" || true
          comm -13 "$unrecorded_state" "$GIT_DIR/unrecorded"; } | sed 's/^[^|]*|..//' | sort -u | head -n 5 |
            while IFS= read -r path; do printf 'changed %q\n' "${path:0:100}"; done
    fi
    mv -f "$GIT_DIR/unrecorded" "$unrecorded_state"
}

# record_tree EARLIER MAX_FILE_BYTES BY_PRODUCTS TIME_FORMAT PATCH_BYTES
# Files of the earlier tree stay tracked, whatever .gitignore has come to say.
# It prints the start of the patch from that tree, which spares a small one its own copy.
record_tree() {
    local avoided=() packing=() time_format=$4
    if [[ ! $1 ]] && workdir_is_empty; then
        printf 'no store\ntree %s\n' "$empty_tree"
        return
    fi
    open_store
    : >"$spared"
    if [[ $1 ]]; then
        [[ $1 == "$empty_tree" ]] || git read-tree "$1"
        avoid_obstacles "$2"
    else
        # One pack is far quicker to write and to copy than an object for each file.
        packing=(-c core.bigFileThreshold=1)
    fi
    open_nested_repositories --exclude-standard
    # Status 1 means that some file was unreadable; the others are added.
    git "${packing[@]}" add --all --ignore-errors -- . "${avoided[@]}" 2>/dev/null || (($? == 1))
    if [[ $1 ]]; then
        if list_unrecorded; then
            add_hidden_work
            list_unrecorded || true
        fi
    else
        add_tracked_files
        list_unrecorded || true
        gather_rules >"$task_rules"
    fi
    report_unrecorded "$3" "$1"
    tree=$(git write-tree)
    if [[ $1 && $1 != "$tree" ]]; then
        printf 'patch '
        set -o pipefail
        { diff_of "$1" "$tree" | head -c "$5" | base64 -w 0; } 2>/dev/null && echo ' ends' || echo
    fi
    rm -rf "$GIT_DIR"
    echo "tree $tree"
}

check_objects() {
    open_store
    git fsck --no-dangling "$1"
}

diff_of() {
    git diff --binary --no-ext-diff --no-textconv "$1" "$2"
}

write_patch() {
    open_store
    diff_of "$1" "$2" >"$3"
}

# Nothing is added on the way, so nothing that a grading left enters the object store.
reset_to() {
    open_store
    git read-tree "$1"
    git update-index -q --refresh >/dev/null || true
    git read-tree --reset -u "$1"
    unrecorded | xargs -0 rm -rf --
}

# Under the same attributes as write_patch, so that every byte comes back as it was.
apply_patch() {
    open_store
    git apply --binary --whitespace=nowarn "$1"
}
