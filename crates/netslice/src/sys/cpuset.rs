//! Sets of CPUs, in the kernel's list notation.

use crate::base::error::OrExplain;
use crate::{Error, Result};
use rustix::thread::{sched_getaffinity, sched_setaffinity};
use std::collections::BTreeSet;
use std::{fmt, str::FromStr};

/// A set of CPUs, written like `0-3,8`.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub struct CpuSet(BTreeSet<usize>);

impl CpuSet {
    pub(crate) const LIMIT: usize = rustix::thread::CpuSet::MAX_CPU;

    /// The CPUs that the calling thread may run on.
    pub fn allowed() -> Result<Self> {
        let mask = sched_getaffinity(None).or_explain("netslice", "read the CPU affinity")?;
        Ok((0..Self::LIMIT).filter(|&cpu| mask.is_set(cpu)).collect())
    }

    /// Sets the calling thread's CPU affinity to this set.
    pub fn pin(&self) -> Result<()> {
        self.pin_thread(None).or_explain(format!("CPU {self}"), "run there")
    }

    pub(crate) fn pin_thread(&self, thread: Option<rustix::thread::Pid>) -> std::io::Result<()> {
        let mut mask = rustix::thread::CpuSet::new();
        for cpu in self.iter().filter(|&cpu| cpu < Self::LIMIT) {
            mask.set(cpu);
        }
        Ok(sched_setaffinity(thread, &mask)?)
    }

    /// Moves the calling thread to these CPUs until the result is dropped, so that the memory
    /// which the kernel allocates meanwhile is on their NUMA node.
    pub(crate) fn visit(&self) -> impl Drop + use<> {
        struct RestoreAffinity(Option<CpuSet>);

        impl Drop for RestoreAffinity {
            fn drop(&mut self) {
                if let Some(cpus) = &self.0 {
                    let _ = cpus.pin();
                }
            }
        }

        let before = CpuSet::allowed().ok();
        match self.pin() {
            Ok(()) => RestoreAffinity(before),
            Err(_) => RestoreAffinity(None),
        }
    }

    /// The CPUs, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.iter().copied()
    }

    /// Whether `cpu` is in the set.
    pub fn contains(&self, cpu: usize) -> bool {
        self.0.contains(&cpu)
    }

    /// How many CPUs there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether the set has no CPUs.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The set as sysfs writes a mask: hexadecimal words, the highest first.
    pub fn mask(&self) -> String {
        let mut words = vec![0u32; self.0.last().map_or(1, |last| last / 32 + 1)];
        for cpu in self.iter() {
            words[cpu / 32] |= 1 << (cpu % 32);
        }
        words.iter().rev().map(|word| format!("{word:x}")).collect::<Vec<_>>().join(",")
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        CpuSet(cpus.into_iter().collect())
    }
}

impl FromStr for CpuSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let first = first.trim().parse().ok()?;
            let last = last.trim().parse().ok()?;
            (first <= last && last < Self::LIMIT).then_some(first..=last)
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        let invalid = || {
            Error::new(format!("`{}`", text.trim()), "not a list of CPUs")
                .fix(format!("write it like 2-5,8, with numbers below {}", Self::LIMIT))
        };
        Ok(ranges.ok_or_else(invalid)?.into_iter().flatten().collect())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<_> = self.iter().collect();
        let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        out.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::CpuSet;

    #[test]
    fn lists_are_read_and_written_as_the_kernel_does() {
        let cpus: CpuSet = "33, 0-2,1 ,8\n".parse().unwrap();
        assert_eq!((cpus.to_string().as_str(), cpus.mask().as_str()), ("0-2,8,33", "2,107"));
        for text in ["", "3-1", "a", "1,,2", "0-99999999999", "-1"] {
            assert!(text.parse::<CpuSet>().is_err(), "{text}");
        }
    }
}
