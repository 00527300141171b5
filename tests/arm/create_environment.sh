#!/usr/bin/env bash
# Create a virtual environment of Debian's arm64 Python that runs under qemu-user, with no binfmt registration.
# Usage: create_environment.sh DIRECTORY. QEMU_CPU selects the emulated core when the environment is used.
set -euo pipefail
environment=$(realpath -m "$1")
mkdir -p "$environment"/{bin,sysroot,apt/lists/partial,apt/archives/partial}
touch "$environment/apt/status"

apt_options=(-qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
    -oDebug::NoLocking=true -oDir::Cache="$environment/apt" -oDir::State::Lists="$environment/apt/lists"
    -oDir::State::Status="$environment/apt/status")
apt-get "${apt_options[@]}" update
apt-get "${apt_options[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6 libgomp1
for package in "$environment"/apt/archives/*.deb; do
    dpkg --extract "$package" "$environment/sysroot"
done
rm -r "$environment/apt"
[ -e "$environment/sysroot/lib" ] || ln -s usr/lib "$environment/sysroot/lib"

# onnxruntime crashes on the host's /proc/cpuinfo, so each core gets a root directory with its own.
write_cpuinfo() {
    local root="$environment/$1" part=$2 features=$3
    mkdir -p "$root/proc"
    ln -sfn ../sysroot/lib "$root/lib"
    ln -sfn ../sysroot/usr "$root/usr"
    for index in $(seq 0 $(($(nproc --all) - 1))); do
        printf 'processor\t: %d\nFeatures\t: %s\nCPU implementer\t: 0x41\nCPU architecture: 8\n' "$index" "$features"
        printf 'CPU variant\t: 0x0\nCPU part\t: %s\nCPU revision\t: 1\n\n' "$part"
    done >"$root/proc/cpuinfo"
}
write_cpuinfo cortex-a53 0xd03 "fp asimd evtstrm crc32 cpuid"
write_cpuinfo cortex-a76 0xd0b "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"

# -0 makes this script `sys.executable`, so that child processes are emulated too.
cat >"$environment/bin/python" <<SCRIPT
#!/bin/sh
export QEMU_CPU=\${QEMU_CPU:-cortex-a53}
exec qemu-aarch64 -L "$environment/\$QEMU_CPU" -0 "$environment/bin/python" "$environment/sysroot/usr/bin/python3" "\$@"
SCRIPT
chmod +x "$environment/bin/python"
echo "home = $environment/sysroot/usr/bin" >"$environment/pyvenv.cfg"
