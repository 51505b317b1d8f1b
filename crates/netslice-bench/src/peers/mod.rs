//! The programs that we measure against.

pub mod vpn;

use super::{Need, Rig};
use netslice_lab::{Namespace, Process};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::{io, process::Command};

pub const TESTPMD: Need = Need::Program("dpdk-testpmd");

/// A peer in C, compiled when it is first needed.
#[derive(PartialEq)]
pub struct Source {
    name: &'static str,
    text: &'static str,
    libraries: &'static [&'static str],
    pub wants: &'static str,
}

pub const PCAP_FORWARDER: Source = Source {
    name: "pcap_forward",
    text: include_str!("pcap_forward.c"),
    libraries: &["-lpcap"],
    wants: "needs a C compiler and libpcap's headers",
};

pub const RAW_SENDER: Source = Source {
    name: "raw_send",
    text: include_str!("raw_send.c"),
    libraries: &[],
    wants: "needs a C compiler",
};

pub const OPENSSL_CBC: Source = Source {
    name: "openssl_cbc",
    text: include_str!("openssl_cbc.c"),
    libraries: &["-lcrypto"],
    wants: "needs a C compiler and the headers of OpenSSL 3",
};

pub const HYPERSCAN: Source = Source {
    name: "hyperscan",
    text: include_str!("hyperscan.c"),
    libraries: &["-lhs"],
    wants: "needs a C compiler and Hyperscan's headers",
};

pub const SOCKET_FORWARDER: Source = Source {
    name: "socket",
    text: include_str!("../../../../examples/c/socket.c"),
    libraries: LIBNETSLICE,
    wants: "needs a C compiler and libnetslice",
};

pub const ZERO_COPY_FORWARDER: Source = Source {
    name: "zero_copy",
    text: include_str!("../../../../examples/c/zero_copy.c"),
    ..SOCKET_FORWARDER
};

const LIBNETSLICE: &[&str] = &["-pthread", "-l:libnetslice.so.0"];

/// Puts the header into `folder`, and the library that was built or installed with this program.
fn provide_libnetslice(folder: &Path) -> io::Result<()> {
    std::fs::write(
        folder.join("netslice.h"),
        include_str!("../../../netslice-c/include/netslice.h"),
    )?;
    let built = std::env::current_exe()?.with_file_name("libnetslice_c.so");
    let library = netslice_cli::bench::installed_library("libnetslice.so.0").unwrap_or(built);
    let link = folder.join("libnetslice.so.0");
    if link.is_symlink() { Ok(()) } else { std::os::unix::fs::symlink(library, link) }
}

impl Source {
    pub fn build(&self, rig: &Rig) -> io::Result<PathBuf> {
        let program = rig.folder().join(self.name);
        if !program.exists() {
            let source = program.with_extension("c");
            std::fs::write(&source, self.text)?;
            let mut compiler = Command::new("cc");
            if self.libraries == LIBNETSLICE {
                let folder = rig.folder();
                provide_libnetslice(folder)?;
                compiler.args(
                    ["-I", "-L", "-Wl,-rpath,"].map(|flag| format!("{flag}{}", folder.display())),
                );
            }
            compiler.args(["-O2", "-o"]).args([&program, &source]).args(self.libraries);
            Process::spawn(&mut compiler)?.wait()?.success()?;
        }
        Ok(program)
    }

    pub fn start(&self, rig: &Rig, inside: &Namespace, arguments: &[&str]) -> io::Result<Process> {
        Process::spawn(pinned(inside, rig.cpu, self.build(rig)?).args(arguments))?.ready()
    }
}

/// Runs the program that is given as its next argument on these CPUs.
pub fn on_cpus(cpus: &[usize]) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", &cpus.iter().map(usize::to_string).collect::<Vec<_>>().join(",")]);
    command
}

/// A command that stays on one CPU.
pub fn pinned(inside: &Namespace, cpu: usize, program: impl AsRef<OsStr>) -> Command {
    let mut command = inside.command("taskset");
    command.args(["-c", &cpu.to_string()]).arg(program);
    command
}

/// Starts testpmd with its forwarding core on `cpu`, and waits until it forwards.
pub fn testpmd(
    rig: &Rig,
    inside: Option<&Namespace>,
    cpu: usize,
    devices: &[&str],
    mode: &str,
) -> io::Result<Process> {
    let mut command = inside
        .map_or_else(|| Command::new("dpdk-testpmd"), |inside| inside.command("dpdk-testpmd"));
    command.env("RUNTIME_DIRECTORY", rig.folder());
    command.args(["--no-huge", "-m", "256", "--no-pci", "--no-telemetry", "--no-shconf"]);
    command.args(["--lcores", &format!("0@{cpu},1@{cpu}")]);
    for device in devices {
        command.args(["--vdev", device]);
    }
    command.args([
        "--",
        "--total-num-mbufs",
        "16384",
        "--forward-mode",
        mode,
        "--stats-period",
        "1",
    ]);
    Process::spawn(&mut command)?.saying("Tx-pps")
}

/// Forwards between the two devices in the middle of a line, over AF_XDP.
pub fn testpmd_bridge(rig: &Rig, middle: &Namespace) -> io::Result<Process> {
    testpmd(
        rig,
        Some(middle),
        rig.cpu,
        &["net_af_xdp0,iface=left", "net_af_xdp1,iface=right"],
        "io",
    )
}

/// For DPDK's test programs. The log then has the frequency of the clock whose cycles they count.
pub const DPDK_ALONE: &str =
    "--no-huge --no-pci --no-shconf --no-telemetry --log-level=lib.eal:debug";

/// The cycles that follow `label` in `output`, as a time.
pub fn nanoseconds(output: &str, label: &str, log: &str) -> io::Result<f64> {
    let after = |text: &str, label| {
        text.split_once(label)?.1.split_whitespace().next()?.parse::<f64>().ok()
    };
    let time = after(output, label)
        .zip(after(log, "TSC frequency is ~"))
        .map(|(cycles, kilohertz)| cycles / kilohertz * 1e6);
    time.ok_or_else(|| io::Error::other(format!("the peer printed no `{label}`")))
}
