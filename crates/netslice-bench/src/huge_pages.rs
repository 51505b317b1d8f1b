//! Gives netslice and DPDK the same size of page, without changing a setting of the machine.
//!
//! netslice puts its pools on transparent huge pages (THP), and DPDK with `--no-huge` does not. A
//! preloaded library, `peers/dpdk_thp.c`, gives it the same. Before the first row with DPDK, each side is
//! started once and its `/proc/PID/smaps_rollup` is read. Unless both have huge pages, THP is turned
//! off for this process and its children while such a row runs.

use crate::peers::{DPDK_THP, dpdk, word_after};
use crate::{Rig, programs};
use netslice_lab::Process;
use rustix::thread::{disable_transparent_huge_pages, transparent_huge_pages_are_disabled};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{fs, io};

/// The smallest pool that netslice makes, in KiB.
const NETSLICE_POOL: u64 = 2 << 10;
/// A little less than the mbufs that testpmd touches at its start, in KiB.
const TESTPMD_POOL: u64 = 32 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Pages {
    /// Huge pages from hugetlbfs, which netslice takes if the machine has some set aside.
    Reserved,
    Transparent,
    Small,
}

impl Pages {
    /// The kind of page that holds at least `kibibytes` of a process's memory.
    fn of(process: io::Result<Process>, kibibytes: u64) -> io::Result<Self> {
        let process = process?;
        let rollup = fs::read_to_string(format!("/proc/{}/smaps_rollup", process.id()))?;
        let field = |name| word_after(&rollup, name).and_then(|it| it.parse().ok()).unwrap_or(0);
        Ok(if field("Private_Hugetlb:") + field("Shared_Hugetlb:") >= kibibytes {
            Pages::Reserved
        } else if field("AnonHugePages:") + field("ShmemPmdMapped:") >= kibibytes {
            Pages::Transparent
        } else {
            Pages::Small
        })
    }
}

/// What each side gets when THP is left on.
#[derive(Clone, Copy)]
struct Probed {
    netslice: Pages,
    dpdk: Pages,
}

impl Probed {
    /// A side that cannot be started counts as having small pages.
    fn once(rig: &Rig) -> Self {
        static PROBED: OnceLock<Probed> = OnceLock::new();
        *PROBED.get_or_init(|| {
            let bridge = format!("bridge null: null: {}", rig.on_cpu());
            let netslice = Pages::of(programs::start(None, &bridge), NETSLICE_POOL);
            let dpdk = Pages::of(dpdk::testpmd_in_memory(rig), TESTPMD_POOL);
            Probed {
                netslice: netslice.unwrap_or(Pages::Small),
                dpdk: dpdk.unwrap_or(Pages::Small),
            }
        })
    }
}

/// The library to preload into a DPDK program, if it compiles and THP is not turned off.
pub fn dpdk_preload(rig: &Rig) -> Option<PathBuf> {
    if transparent_huge_pages_are_disabled().unwrap_or(false) {
        return None;
    }
    DPDK_THP.build(rig).ok()
}

/// Keeps both sides on the same size of page until it is dropped.
pub struct SamePages {
    /// What the report says about the pages.
    pub description: &'static str,
    reenable_thp: bool,
}

impl SamePages {
    pub fn arrange(rig: &Rig) -> Self {
        let Probed { netslice, dpdk } = Probed::once(rig);
        let with_thp = |description| SamePages { description, reenable_thp: false };
        match (netslice, dpdk) {
            (Pages::Transparent, Pages::Transparent) => with_thp("transparent for both"),
            (Pages::Reserved, Pages::Transparent) => {
                with_thp("reserved for netslice's pools, transparent for DPDK")
            }
            (Pages::Reserved, _) => {
                Self::without_thp("UNEQUAL, reserved for netslice's pools only")
            }
            _ => Self::without_thp("none for either"),
        }
    }

    fn without_thp(description: &'static str) -> Self {
        let was_disabled = transparent_huge_pages_are_disabled().unwrap_or(false);
        match disable_transparent_huge_pages(true) {
            Ok(()) => SamePages { description, reenable_thp: !was_disabled },
            Err(_) => SamePages { description: "not known to be equal", reenable_thp: false },
        }
    }
}

impl Drop for SamePages {
    fn drop(&mut self) {
        if self.reenable_thp {
            let _ = disable_transparent_huge_pages(false);
        }
    }
}
