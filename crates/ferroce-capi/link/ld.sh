#!/bin/sh
# Stands in for the linker; build.rs fills in the two paths.
#
# rustc always passes a version script without names, which GNU ld will not combine with ours, so
# it is dropped. The result is then copied to where the ferroce command looks for it.
set -eu
linker='@LINKER@'
delivery='@DELIVERY@'

output='' previous=''
for argument; do
    shift
    [ "$previous" != -o ] || output=$argument
    previous=$argument
    case $argument in
    --version-script=*/exports.map) set -- "$@" "$argument" ;;
    --version-script=*) ;;
    *) set -- "$@" "$argument" ;;
    esac
done
"$linker" "$@"
cp "$output" "$delivery.$$"
mv "$delivery.$$" "$delivery"
