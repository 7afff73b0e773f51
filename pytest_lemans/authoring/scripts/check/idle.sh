#!/usr/bin/env bash
# The solution of each later step, since the patch holds the whole work.
