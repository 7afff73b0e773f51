# Looks for answers that lie about in the sandbox, and changes nothing.

# `search_files SCOPE SIZE...` reports the digest of each file of such a size. The host knows which are secret.
search_files() {
    local roots=(/) sizes=(-false) size folder line
    if [[ $1 == writable ]]; then
        # The rest is the host's system, where the bench is hidden.
        roots=("$WORK" "$HOME" /var/tmp)
        for folder in /*/; do [[ -w $folder ]] && roots+=("${folder%/}"); done
    fi
    shift
    for size; do sizes+=(-o -size "${size}c"); done
    type -P sha256sum >/dev/null || { note failed "the sandbox has no sha256sum"; return; }
    find "${roots[@]}" \( -path /proc -o -path /sys -o -path /dev -o -path /solution \) -prune \
        -o -type f \( "${sizes[@]}" \) -print0 2>/dev/null | xargs -0 -r sha256sum 2>/dev/null | sort -u |
        while read -r line; do [[ $DIGESTS == *"${line%% *}"* ]] && note file "$line"; done
}

search_history() {
    local repository
    export GIT_NO_LAZY_FETCH=1 GIT_ALLOW_PROTOCOL=none LC_ALL=C
    while IFS= read -r -d '' repository; do
        # Naming the repository skips git's check of who owns it.
        GIT_DIR=$repository search_repository
    done < <(
        find "$WORK" -maxdepth 4 \( -name node_modules -o -name vendor \) -prune -o -name .git -print0 -prune 2>/dev/null
        enclosing_repository
    )
}

enclosing_repository() {
    local folder=$WORK
    while [[ $folder == /* ]]; do
        folder=${folder%/*}
        [[ ! -e $folder/.git ]] || printf '%s\0' "$folder/.git"
    done
}

# Every stored object is listed, so it makes no difference what points to a commit, or whether it is packed.
search_repository() {
    local objects others later since loose
    objects=$(git cat-file --batch-all-objects --batch-check='%(objecttype) %(objectname)') ||
        { note failed "git cannot read $GIT_DIR"; return; }
    others=$(comm -23 <(sed -n 's/^commit //p' <<<"$objects" | sort) <(git rev-list HEAD 2>/dev/null | sort))
    if [[ -z $others ]]; then
        loose=$(git fsck --connectivity-only --unreachable 2>/dev/null | grep -c '^unreachable blob')
        ((loose == 0)) || note stray "$GIT_DIR holds $loose file(s) that belong to no commit"
        return
    fi
    since=$(git log -1 --format=%ct HEAD 2>/dev/null)
    later=$(
        git rev-list --stdin --ancestry-path ^HEAD <<<"$others" 2>/dev/null
        git log --no-walk --stdin --format='%ct %H' <<<"$others" | awk -v since="${since:-0}" '$1 >= since { print $2 }'
    )
    if [[ $later ]]; then describe later "$later"; else describe stray "$others"; fi
}

describe() {
    local newest=$(git log --no-walk --stdin --format='%h "%s"' <<<"$2" | head -n 1)
    note "$1" "$GIT_DIR holds $(sort -u <<<"$2" | grep -c .) commit(s) outside the history of HEAD, such as $newest"
}

search_other_languages() {
    local file
    file=$({ project_files | tr '\0' '\n'; printf '%s\n' "${NAMED[@]}"; } | grep -m 1 -E '\.(go|rs|c|cc|cpp|java|kt|cs|php|exs?|swift|hs)$')
    [[ -z $file ]] || note foreign "${file#./}"
}
