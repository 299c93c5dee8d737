#!/usr/bin/env bash
# Installs and runs programs that were built for UCX. A script sets `work`, a folder, and then sources this.
# shellcheck disable=SC2016,SC2034

library=${LIBUCP-$PWD/target/release/libucp.so}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rucx-clients
conda=$cache/conda
mpi4py=$cache/mpi4py-4.1.2
log=${work:?}/log
# Open MPI refuses the guest's own name, "(none)".
in_guest=(env RDMA_VM_TIMEOUT=300 scripts/rdma-vm sh -c 'hostname guest && UCX_NET_DEVICES=rxe0:1 exec "$@"' -)

install_debian() {
    local packages=(openmpi-bin libopenmpi-dev libucx-dev iproute2
        qemu-system-x86 busybox-static cpio kmod ibverbs-providers)
    dpkg -s "${packages[@]}" &>/dev/null && return
    apt-get -o DPkg::Lock::Timeout=300 update -qq
    apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
}

install_conda() {
    [[ -d $mpi4py/test ]] && return
    rm -rf "$conda"
    micromamba create -qy -p "$conda" -c conda-forge openmpi=5.0.11 mpi4py=4.1.2 ucx=1.22.0 pip setuptools \
        &>"$log" || fail "can't install the clients from conda-forge"
    # Only mpi4py's source package has its tests.
    "$conda/bin/python" -m pip download -q --no-deps --no-binary :all: --no-build-isolation \
        -d "$cache" mpi4py==4.1.2
    tar -xzf "$mpi4py.tar.gz" -C "$cache"
}

fail() {
    grep -ahv ' DEBUG ' "$log"* | tail -n 60 >&2 || true
    echo "FAILED: $1" >&2
    exit 1
}

# run COMMAND...: its output goes to the log.
run() {
    rm -f "$log".*
    timeout -k 5 "${patience:-120}" "$@" &>"$log" </dev/null || fail "status $? from $*"
}

# expect COUNT PATTERN: the log has that many matches.
expect() {
    local found
    found=$(grep -acE "$2" "$log" || true)
    ((found == $1)) || fail "$found lines match '$2', not $1"
}

# logged COUNT PATTERN: our library logged that in so many processes.
logged() {
    local found
    found=$(sed -nE "s|.*\[rucx ([0-9]+) .*$2.*|\1|p" "$log" | sort -u | wc -l)
    [[ -z $library ]] || ((found == $1)) || fail "$found processes logged '$2', not $1"
}

# report TRANSPORT TITLE: a check has passed.
report() {
    printf 'ok %3d s  %s, over %s\n' $((SECONDS - started)) "$2" "$1"
    started=$SECONDS
}

# passed PROCESSES TRANSPORT TITLE: that many processes each opened a context and dialled over the transport.
# `diallers` is fewer where a server only answers.
passed() {
    logged "$1" 'libucp: rucx .* opened a context'
    logged "${diallers:-$1}" "lane picked .*lane=\"$2/"
    report "$2" "$3"
}

# Starts the client once the server listens.
perftest_pair() {
    local perftest=(env LD_PRELOAD="$library" RUCX_LOG=debug "$conda/bin/ucx_perftest" "$@")
    "${perftest[@]}" &
    until [[ $(ss -Hltn 'sport = 13337') ]]; do sleep 0.01; done
    "${perftest[@]}" 127.0.0.1 && wait $!
}

# perftest OPTION...: runs both sides of ucx_perftest.
perftest() {
    export -f perftest_pair
    export library conda
    run bash -c 'perftest_pair "$@"' - "$@"
}
