# After environment.patch: leaves no time stamp, cache or history that shows what it changed. Run in the workdir.
set -e
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
export GIT_AUTHOR_NAME=lemans GIT_AUTHOR_EMAIL=lemans@localhost
export GIT_COMMITTER_NAME=lemans GIT_COMMITTER_EMAIL=lemans@localhost
# What the old repository tracked, and what the patch made, stays tracked even where .gitignore matches it.
patch=/lemans/setup/environment.patch
{
    GIT_DIR=.git git -c core.fsmonitor= ls-files -z || true
    [[ ! -f ${patch%/*}/environment.tar.gz ]] || find . -name .git -prune -o ! -type d -printf '%P\0'
    GIT_DIR=/dev/null git apply --numstat -z "$patch" |
        while IFS= read -r -d '' line; do printf '%s\0' "${line#*$'\t'*$'\t'}"; done
} >"$patch.paths" 2>/dev/null
rm -rf .git tmp/cache/bootsnap*
touch .
find . -mindepth 1 -exec touch -h -r . {} +
git -c init.defaultBranch=main init --quiet
# Naming the repository skips git's check of who owns the workdir.
export GIT_DIR=$PWD/.git
git add --all
git check-ignore -z --stdin <"$patch.paths" 2>/dev/null | while IFS= read -r -d '' path; do
    [[ ! -f $path && ! -L $path ]] || printf '%s\0' "$path"
done | git update-index -z --add --stdin
git -c gc.auto=0 -c maintenance.auto=false commit --quiet --allow-empty -m 'Initial commit'
