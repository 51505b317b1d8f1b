//! How `netslice bench` finds `netslice-bench`, and what a report says about its peers.

use crate::site::Site;
use crate::support::*;
use netslice_lab::{Ended, Process};
use std::process::Command;
use std::{fs, io};

/// Runs a copy of `netslice` that is alone in its folder, with `path` as its `PATH`.
fn run_copy(site: &Site, path: &str, arguments: &str) -> io::Result<Ended> {
    let copy = site.path("netslice");
    if fs::metadata(&copy).is_err() {
        Process::spawn(Command::new("install").args([NETSLICE, &copy]))?.wait()?.success()?;
    }
    let mut command = Command::new(copy);
    command.env("PATH", path);
    site.spawn(command, arguments)?.wait()
}

#[test]
fn the_benchmark_program_is_looked_for_beside_netslice_and_then_on_the_path() -> Test {
    let site = Site::new();
    let path = site.path("bin");
    fs::create_dir(&path)?;
    let missing = refusal(run_copy(&site, &path, "bench null")?);
    assert_has(&missing, "cargo install --locked --path crates/netslice-bench");
    assert_has(&run_copy(&site, &path, "bench --help")?.success()?.stdout, "appliance-tables");

    std::os::unix::fs::symlink("/bin/echo", site.path("bin/netslice-bench"))?;
    let echoed = run_copy(&site, &path, "bench null --rounds 3 pipe")?.success()?.stdout;
    assert_eq!(echoed, "null --rounds 3 pipe\n");

    std::os::unix::fs::symlink("/bin/false", site.path("netslice-bench"))?;
    let ended = run_copy(&site, &path, "bench null")?;
    assert!(ended.status.code() == Some(1) && ended.stdout.is_empty(), "{ended:?}");
    Ok(())
}

#[test]
fn a_row_with_dpdk_names_its_version_and_the_pages_of_both_sides() -> Test {
    needs_root!("dpdk-testpmd", "cc");
    let mut command = Command::new(netslice_bench());
    command.args("null --rounds 1 --duration 100ms --json".split(' '));
    let report = Process::spawn(&mut command)?.wait()?.json()?;
    let conditions = &report["rows"][0]["conditions"];
    let version = conditions["DPDK"].as_str().unwrap();
    assert!(version.starts_with(|letter: char| letter.is_ascii_digit()), "{report}");
    assert!(conditions["huge pages"].is_string(), "{report}");
    Ok(())
}
