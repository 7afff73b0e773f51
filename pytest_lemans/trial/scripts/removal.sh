# Takes the paths of `agent.remove` out of the workdir, where it runs, and out of sight of its repository.
set -e
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_LITERAL_PATHSPECS=1
export GIT_AUTHOR_NAME=lemans GIT_AUTHOR_EMAIL=lemans@localhost
export GIT_COMMITTER_NAME=lemans GIT_COMMITTER_EMAIL=lemans@localhost
# Naming the repository skips git's check of who owns the workdir.
export GIT_DIR=$PWD/.git GIT_WORK_TREE=$PWD

drop_from_index() {
    git ls-files -z -- "$@" | git update-index -z --force-remove --stdin
}

# The commit of environment_patch.sh is made anew, as if the paths had never been there.
rewrite_baseline() {
    local tree commit
    tree=$(
        export GIT_INDEX_FILE=$GIT_DIR/index.lemans
        git read-tree HEAD && drop_from_index "$@" && git write-tree && rm "$GIT_INDEX_FILE"
    )
    commit=$(git commit-tree -m 'Initial commit' "$tree")
    git update-ref HEAD "$commit"
    drop_from_index "$@"
    git reflog expire --expire=now --all
    if compgen -G "$GIT_DIR/objects/pack/*.pack" >/dev/null; then git repack -adq; fi
    git prune --expire=now
}

# Tests may name the commits of a task's own history, so that stays. No status, diff or reset brings the paths up.
hide_from_git() {
    local owner
    [[ -d .git && $(git ls-files -- "$@" 2>/dev/null) ]] || return 0
    owner=$(stat -c %u:%g .git)
    if [[ $(git log --all -2 --format=%ae) == "$GIT_AUTHOR_EMAIL" ]]; then
        rewrite_baseline "$@"
    else
        git ls-files -z -- "$@" | git update-index -z --skip-worktree --stdin
    fi
    [[ ${owner%:*} == "$EUID" ]] || chown -hR "$owner" .git
}

remove_paths() {
    local workdir path folder real=()
    workdir=$(pwd -P)
    for path; do
        if [[ ! -e $path && ! -L $path ]]; then
            echo "absent $path"
            continue
        fi
        folder=$(cd -P -- "./$(dirname -- "$path")" && pwd)
        if [[ ${folder%/}/ != "${workdir%/}"/* ]]; then
            echo "$path lies in $folder, outside the workdir. Name the link that leads there instead."
            return 1
        fi
        path=${folder%/}/${path##*/}
        real+=("${path#"${workdir%/}"/}")
    done
    ((${#real[@]})) || return 0
    rm -rf -- "${real[@]}"
    hide_from_git "${real[@]}"
}
