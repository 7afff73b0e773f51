#!/usr/bin/env bash
# Applies a mutant or an alternative in the workdir, with whatever the image has.
patch=/solution/solution.patch
[[ -s $patch ]] || { echo "The patch is empty."; exit 1; }
# In a folder of a larger repository, git would pass over every file without a word.
type -P git >/dev/null && GIT_CEILING_DIRECTORIES=${PWD%/*} exec git apply --binary --whitespace=nowarn "$patch"
type -P patch >/dev/null && exec patch -p1 --batch --forward --input="$patch"
echo "The image has neither git nor patch to apply it with."
exit 127
