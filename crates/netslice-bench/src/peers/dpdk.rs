//! DPDK's testpmd and test programs. They run without reserved huge pages and without PCI devices.

use super::{Program, Version, word_after};
use crate::{Need, Rig, huge_pages, programs};
use netslice_cli::bench::median;
use netslice_lab::{Namespace, Process, wait_until};
use std::io;
use std::process::Command;

/// The environment variable that tells the EAL where to keep its sockets and lock files.
pub const RUNTIME_FOLDER: &str = "RUNTIME_DIRECTORY";
/// The arguments that keep the EAL away from the machine's devices and from other DPDK programs.
const ISOLATED: [&str; 4] = ["--no-huge", "--no-pci", "--no-shconf", "--no-telemetry"];
/// Makes the EAL log the frequency of the clock whose cycles the test programs count.
pub const LOG_CLOCK: &str = "--log-level=lib.eal:debug";

const DPDK_VERSION: Version = Version { of: "DPDK", after: "RTE Version: 'DPDK " };

const fn program(name: &'static str) -> Program {
    Program { name, version_arguments: "-v --no-huge --no-pci --help", versions: &[DPDK_VERSION] }
}

pub const TESTPMD: Need = Need::Program(&program("dpdk-testpmd"));
pub const TEST: Need = Need::Program(&program("dpdk-test"));
pub const TEST_ACL: Need = Need::Program(&program("dpdk-test-acl"));
pub const TEST_FIB: Need = Need::Program(&program("dpdk-test-fib"));
pub const TEST_CRYPTO_PERF: Need = Need::Program(&Program {
    name: "dpdk-test-crypto-perf",
    // The driver logs its library's version when the device is created.
    version_arguments: "-v --no-huge --no-pci --no-shconf --no-telemetry -m 256 \
        --vdev crypto_aesni_mb --log-level=pmd.*:info -- --help",
    versions: &[DPDK_VERSION, Version { of: "ipsec-mb", after: "library version used: " }],
});

/// Adds the environment and the EAL arguments that every DPDK program gets here.
pub fn prepare(rig: &Rig, command: &mut Command) {
    command.env(RUNTIME_FOLDER, rig.folder()).args(ISOLATED);
    if let Some(library) = huge_pages::dpdk_preload(rig) {
        command.env("LD_PRELOAD", library);
    }
}

/// A time in nanoseconds, from the cycles that follow `label` in `output`. `log` must be from a run
/// with [`LOG_CLOCK`].
pub fn nanoseconds(output: &str, label: &str, log: &str) -> io::Result<f64> {
    let cycles = number_after(output, label)?;
    let kilohertz = number_after(log, "TSC frequency is ~")?;
    Ok(cycles / kilohertz * 1e6)
}

fn number_after(text: &str, label: &str) -> io::Result<f64> {
    let number = word_after(text, label).and_then(|word| word.parse().ok());
    number.ok_or_else(|| io::Error::other(format!("the peer printed no `{label}`")))
}

/// Starts testpmd with its forwarding core on `cpu`, and waits until it forwards.
pub fn testpmd(
    rig: &Rig,
    namespace: Option<&Namespace>,
    cpu: usize,
    devices: &[&str],
    forward_mode: &str,
) -> io::Result<Process> {
    let mut command = programs::command(namespace, "dpdk-testpmd");
    prepare(rig, &mut command);
    command.args(["-m", "256", "--lcores", &format!("0@{cpu},1@{cpu}")]);
    for device in devices {
        command.args(["--vdev", device]);
    }
    command.args(["--", "--total-num-mbufs", "16384", "--stats-period", "1"]);
    command.args(["--forward-mode", forward_mode]);
    Process::spawn(&mut command)?.saying("Tx-pps")
}

/// Starts testpmd on AF_XDP between the two devices in the middle of a line.
pub fn testpmd_bridge(rig: &Rig, middle: &Namespace) -> io::Result<Process> {
    let devices = ["net_af_xdp0,iface=left", "net_af_xdp1,iface=right"];
    testpmd(rig, Some(middle), rig.cpu, &devices, "io")
}

/// Starts testpmd between two null devices, where it rewrites each frame's MAC addresses.
pub fn testpmd_in_memory(rig: &Rig) -> io::Result<Process> {
    testpmd(rig, None, rig.cpu, &["net_null0", "net_null1"], "mac")
}

/// The rate of [`testpmd_in_memory`] in Mpps, in both directions together.
pub fn in_memory_rate(rig: &Rig) -> io::Result<f64> {
    steady_rate(rig, &testpmd_in_memory(rig)?, "Tx", 2, 1)
}

/// The median of the rates that testpmd prints once a second for `direction`, in Mpps and summed
/// over its `ports`. The first `skipped` seconds are left out.
pub fn steady_rate(
    rig: &Rig,
    testpmd: &Process,
    direction: &str,
    ports: usize,
    skipped: usize,
) -> io::Result<f64> {
    let rates = || rates_by_second(&testpmd.stdout(), direction, ports, skipped);
    std::thread::sleep(rig.window);
    wait_until("testpmd's rates", || rates().len() as f64 >= rig.window.as_secs_f64())?;
    Ok(median(&mut rates()))
}

fn rates_by_second(output: &str, direction: &str, ports: usize, skipped: usize) -> Vec<f64> {
    // A rate counts only once the next label follows it, since the last line may be incomplete.
    let next_label = format!("{direction}-bps");
    let by_port: Vec<f64> = output
        .split(&format!("{direction}-pps:"))
        .skip(1 + skipped * ports)
        .filter_map(|rest| rest.split_once(&next_label)?.0.trim().parse().ok())
        .collect();
    by_port.chunks_exact(ports).map(|rates| rates.iter().sum::<f64>() / 1e6).collect()
}
