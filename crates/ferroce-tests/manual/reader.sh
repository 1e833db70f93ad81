#!/bin/bash
# What a reader of the manual has at hand. Each block of commands runs after this, in an empty folder.
set -eo pipefail
PATH=$PWD/own:$COMMAND:$PATH
ln -s "$CHECKOUT"/* "$PACKAGES"/* .

# The reader's own programs fail unless they are on ferroce. One that is to be broken stays.
mkdir own
for name in server client test.sh own/PROGRAM; do
    cat >$name <<'END'
#!/bin/sh
if [ "$FERROCE_ALLOW_FAULTS" ]; then exec rping -s; else ibv_devices | grep fe_; fi
END
    chmod +x $name
done
printf 'test:\n\t./test.sh\n' >Makefile

# Waits for the server, however busy the machine is.
sleep() { until grep -q '@ferroce/.*listen' /proc/net/unix; do command sleep 0.05; done; }

wireshark() { tshark -r "$@"; }

pip() { /usr/bin/python3 -m pip "$@" --no-index --target environment && environment/bin/ferroce -V; }

# Only `sudo apt install`: a file is unpacked, and any other package must be there already.
sudo() {
    [[ $1 == apt* && $2 == install ]]
    for name in "${@:3}"; do
        if [[ $name == ./* ]]; then dpkg -x "$name" system; else dpkg -s "$name" >/dev/null; fi
    done
}
