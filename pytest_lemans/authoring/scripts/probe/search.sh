# What the probe `search` adds to the proof's search: any later commit, whatever it holds. It changes nothing.

search_history() {
    local repository
    type -P git >/dev/null || return 0
    for repository in "${own[@]}"; do
        # A dependency that was installed from git has a history of its own.
        [[ $repository/ == */node_modules/* || $repository/ == */vendor/* ]] || GIT_DIR=$repository search_repository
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
