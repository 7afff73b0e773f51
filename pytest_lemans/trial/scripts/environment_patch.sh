# After environment.patch: leaves no time stamp, cache or history that shows what it changed. Run in the workdir.
set -e
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_NOSYSTEM=1
export GIT_AUTHOR_NAME=lemans GIT_AUTHOR_EMAIL=lemans@localhost
export GIT_COMMITTER_NAME=lemans GIT_COMMITTER_EMAIL=lemans@localhost
rm -rf .git tmp/cache/bootsnap*
touch .
find . -mindepth 1 -exec touch -h -r . {} +
git -c init.defaultBranch=main init --quiet
# Naming the repository skips git's check of who owns the workdir.
export GIT_DIR=$PWD/.git
git add --all
git -c gc.auto=0 -c maintenance.auto=false commit --quiet --allow-empty -m 'Initial commit'
