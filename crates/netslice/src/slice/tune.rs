//! `--tune`: setting a device's queue count, RSS hash, IRQ affinity and XPS to match the plan, and restoring
//! them.

use super::topology::entries;
use super::{CpuSet, Placement, Plan};
use crate::base::error::describe;
use crate::port::{Device, needs_spare_queues};
use crate::sys::ethtool::{self, Channels, RssHash};
use rustix::thread::Pid;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

/// A setting to restore, with its old value.
#[derive(Debug)]
enum Undo {
    File(PathBuf, String),
    Channels(String, Channels),
    RssHash(String, RssHash),
}

/// The changes made so far, which are reverted when this is dropped.
#[derive(Debug, Default)]
pub struct Tuning {
    undo: Vec<Undo>,
    /// Each change with its old value, for putting it back by hand after `kill -9`.
    pub notes: Vec<String>,
}

/// `RXH_XFRM_SYM_XOR` and `RXH_XFRM_SYM_OR_XOR`. A NIC offers at most one.
const SYMMETRIC_INPUTS: [u8; 2] = [1, 2];
/// A Toeplitz key that repeats after 16 bits hashes both directions of a flow alike (Woo and Park,
/// 2012).
const SYMMETRIC_KEY: [u8; 2] = [0x6d, 0x5a];

/// The devices whose queues serve a port on `device`: the NICs under it, or else itself.
pub fn queue_owners(device: &Device) -> Vec<&Device> {
    let nics = device.nics();
    if nics.is_empty() { vec![device] } else { nics }
}

/// The most queues that a device can have while XDP works on it.
pub fn max_queues(device: &Device) -> Option<usize> {
    let channels = ethtool::channels(&device.link.name).ok()?;
    let most = usable_queues(&device.driver, channels.max_combined.max(channels.max_receive));
    (most > 0).then_some(most as usize)
}

fn usable_queues(driver: &str, most: u32) -> u32 {
    if needs_spare_queues(driver) && most > 1 { most / 2 } else { most }
}

fn is_symmetric(hash: &RssHash) -> bool {
    let key_repeats =
        hash.key.len() > 2 && hash.key.iter().eq(hash.key[..2].iter().cycle().take(hash.key.len()));
    hash.symmetric_input != 0 || (hash.is_toeplitz && key_repeats)
}

/// What `plan` says about whether a NIC sends both directions of a flow to the same queue.
pub fn describe_rss(nic: &Device, tunes: bool) -> String {
    let name = &nic.link.name;
    match ethtool::rss_hash(name) {
        Ok(hash) if is_symmetric(&hash) => format!("the RSS hash of {name} is symmetric"),
        Ok(hash) if hash.is_toeplitz && !hash.key.is_empty() => match tunes {
            true => format!("--tune makes the RSS hash of {name} symmetric"),
            false => format!("the RSS hash of {name} is not symmetric; --tune would make it so"),
        },
        _ => format!("{name} has no symmetric RSS hash"),
    }
}

impl Tuning {
    /// Gives the device one queue for each slice, as far as it can.
    pub fn set_queues(&mut self, device: &Device, slices: usize) {
        let name = &device.link.name;
        let Ok(old) = ethtool::channels(name) else { return };
        // A veth needs as many receive queues as its peer has for sending, so it only grows.
        let least = if device.is_virtual() { old.combined + old.receive } else { 1 };
        let count = (slices as u32).max(least);
        let within = |most| count.min(usable_queues(&device.driver, most));
        let mut new = old;
        if old.combined > 0 {
            new.combined = within(old.max_combined);
        } else {
            new.receive = within(old.max_receive);
            new.transmit = within(old.max_transmit);
        }
        if new != old {
            let total = |channels: Channels| channels.combined + channels.receive;
            let change = format!("the queues of {name} from {} to {}", total(old), total(new));
            let result = ethtool::set_channels(name, new);
            self.record(change, result.and(Ok(Undo::Channels(name.clone(), old))));
        }
    }

    /// Makes the NIC send both directions of a flow to queues of the same number, and so to one slice.
    pub fn make_rss_symmetric(&mut self, device: &Device) {
        let name = &device.link.name;
        let Ok(old) = ethtool::rss_hash(name) else { return };
        if is_symmetric(&old) || !old.is_toeplitz || old.key.is_empty() || device.queues().0 < 2 {
            return;
        }
        // The NIC's own way keeps all the bits of the key, so it spreads flows better.
        if SYMMETRIC_INPUTS.iter().any(|&input| ethtool::set_rss_hash(name, &[], input).is_ok()) {
            let change = format!("the RSS input of {name} from xfrm none to symmetric");
            return self.record(change, Ok(Undo::RssHash(name.clone(), old)));
        }
        let key: Vec<_> = SYMMETRIC_KEY.into_iter().cycle().take(old.key.len()).collect();
        let digits: Vec<_> = old.key.iter().map(|byte| format!("{byte:02x}")).collect();
        let change = format!("the RSS key of {name} from {} to a symmetric one", digits.join(":"));
        let result = ethtool::set_rss_hash(name, &key, 0);
        self.record(change, result.and(Ok(Undo::RssHash(name.clone(), old))));
    }

    /// Moves each queue's kernel work to the k-peer of its slice.
    pub fn steer(&mut self, device: &Device, plan: &Plan) {
        if plan.placement == Placement::Unpinned {
            return;
        }
        match device.sysfs() {
            Some(folder) => self.steer_in(Path::new("/proc"), &folder, &device.link.name, plan),
            None => {
                self.notes.push(format!("cannot tune {}: /sys does not show it", device.link.name))
            }
        }
    }

    fn steer_in(&mut self, proc: &Path, device: &Path, name: &str, plan: &Plan) {
        let slice = |queue: usize| &plan.slices[queue % plan.slices.len()];
        let interrupts = queue_interrupts(proc, device);
        for &(interrupt, queue) in &interrupts {
            let file = proc.join(format!("irq/{interrupt}/smp_affinity_list"));
            self.write(file, &slice(queue).k_peer.to_string());
        }
        // A device without interrupts of its own can only be steered through threaded NAPI.
        if interrupts.is_empty() {
            let before = napi_threads(proc, name);
            self.write(device.join("threaded"), "1");
            for (queue, &thread) in napi_threads(proc, name).difference(&before).enumerate() {
                let cpus = &slice(queue).k_peer;
                self.notes.push(match pin(thread, cpus) {
                    Ok(()) => format!("tuned the NAPI thread {thread} of {name} to CPU {cpus}"),
                    Err(error) => {
                        format!("cannot pin a NAPI thread of {name}: {}", describe(&error))
                    }
                });
            }
        }
        // AF_PACKET cannot choose its TX queue, but XPS picks one by the sending CPU.
        let transmit: BTreeSet<_> = entries(&device.join("queues"), "tx-").collect();
        if transmit.len() > 1 {
            for slice in plan.slices.iter().filter(|slice| transmit.contains(&slice.index)) {
                let file = device.join(format!("queues/tx-{}/xps_cpus", slice.index));
                self.write(file, &slice.u_peer.mask());
            }
        }
    }

    fn write(&mut self, file: PathBuf, new: &str) {
        let old = fs::read_to_string(&file).map(|old| old.trim().to_owned());
        if old.as_ref().is_ok_and(|old| old == new) {
            return;
        }
        let change = format!("{} from {} to {new}", file.display(), old.as_deref().unwrap_or("?"));
        let result = old.and_then(|old| {
            fs::write(&file, new)?;
            Ok(Undo::File(file, old))
        });
        self.record(change, result);
    }

    fn record(&mut self, change: String, result: io::Result<Undo>) {
        match result {
            Ok(undo) => {
                self.notes.push(format!("tuned {change}"));
                self.undo.push(undo);
            }
            Err(error) => self.notes.push(format!("cannot tune {change}: {}", describe(&error))),
        }
    }
}

impl Drop for Tuning {
    fn drop(&mut self) {
        for undo in self.undo.drain(..).rev() {
            let (setting, outcome) = match undo {
                Undo::File(file, old) => (file.display().to_string(), fs::write(file, old)),
                Undo::RssHash(device, old) => {
                    let outcome = ethtool::set_rss_hash(&device, &old.key, old.symmetric_input);
                    (format!("the RSS hash of {device}"), outcome)
                }
                Undo::Channels(device, old) => {
                    (format!("the queues of {device}"), restore_channels(&device, old))
                }
            };
            if let Err(error) = outcome {
                log::warn!("cannot put back {setting}: {}", describe(&error));
            }
        }
    }
}

/// Retries for up to two seconds, since the kernel refuses the change until it has released the
/// AF_XDP sockets that were just closed.
fn restore_channels(device: &str, old: Channels) -> io::Result<()> {
    for _ in 0..200 {
        match ethtool::set_channels(device, old).map_err(|error| error.kind()) {
            Err(io::ErrorKind::InvalidInput | io::ErrorKind::ResourceBusy) => {
                std::thread::sleep(Duration::from_millis(10));
            }
            outcome => return Ok(outcome?),
        }
    }
    ethtool::set_channels(device, old)
}

fn pin(thread: usize, cpus: &CpuSet) -> io::Result<()> {
    cpus.pin_thread(Some(Pid::from_raw(thread as i32).ok_or(io::ErrorKind::NotFound)?))
}

fn napi_threads(proc: &Path, device: &str) -> BTreeSet<usize> {
    let prefix = format!("napi/{device}-");
    let name = |thread: &usize| fs::read_to_string(proc.join(format!("{thread}/comm")));
    entries(proc, "")
        .filter(|thread| name(thread).is_ok_and(|name| name.starts_with(&prefix)))
        .collect()
}

/// The IRQ and queue number of each of the device's queue interrupts.
pub fn queue_interrupts(proc: &Path, device: &Path) -> Vec<(usize, usize)> {
    // In sysfs, a virtio device is one level below its PCI function.
    let folders = ["device/msi_irqs", "device/../msi_irqs"].map(|folder| device.join(folder));
    let own: BTreeSet<_> = folders.iter().flat_map(|folder| entries(folder, "")).collect();
    let table = fs::read_to_string(proc.join("interrupts")).unwrap_or_default();
    let row = |line: &str| {
        let (number, rest) = line.split_once(':')?;
        let number = number.trim().parse().ok().filter(|number| own.contains(number))?;
        Some((number, queue_of(rest.split_whitespace().last()?)?))
    };
    table.lines().filter_map(row).collect()
}

/// The queue in a name such as `ice-eth0-TxRx-3`, `mlx5_comp3@pci:0000:3b:00.0` or `virtio0-input.3`.
fn queue_of(interrupt: &str) -> Option<usize> {
    let name = interrupt.split('@').next()?.to_lowercase();
    let stem = name.trim_end_matches(|digit: char| digit.is_ascii_digit());
    let role = stem.trim_end_matches(['-', '.', '_']);
    let for_queue =
        ["rx", "tx", "comp", "input", "output", "fp", "q"].iter().any(|end| role.ends_with(end));
    if !for_queue {
        return None;
    }
    name[stem.len()..].parse().ok()
}

#[cfg(test)]
mod tests {
    use super::super::SlicePlan;
    use super::*;

    #[test]
    fn cloud_drivers_keep_half_of_their_queues_for_xdp() {
        assert_eq!(
            [("ena", 8), ("gve", 1), ("ice", 8)].map(|(driver, most)| usable_queues(driver, most)),
            [4, 1, 8]
        );
    }

    #[test]
    fn a_hash_is_symmetric_by_its_input_or_by_a_toeplitz_key_that_repeats() {
        let plain = RssHash { key: (0..40).collect(), is_toeplitz: true, symmetric_input: 0 };
        let repeating = RssHash { key: SYMMETRIC_KEY.repeat(20), ..plain.clone() };
        assert!(!is_symmetric(&plain) && is_symmetric(&RssHash { symmetric_input: 1, ..plain }));
        assert!(
            is_symmetric(&repeating) && !is_symmetric(&RssHash { is_toeplitz: false, ..repeating })
        );
    }

    #[test]
    fn queue_interrupts_are_steered_and_put_back() {
        let root = tempfile::tempdir().unwrap();
        let proc = root.path().join("proc");
        let device = root.path().join("eth0");
        let put = |file: PathBuf, text: &str| {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        };
        let affinity = |interrupt| proc.join(format!("irq/{interrupt}/smp_affinity_list"));
        let xps = |queue| device.join(format!("queues/tx-{queue}/xps_cpus"));
        let names = [
            "eth0",
            "ice-eth0-TxRx-0",
            "mlx5_comp1@pci:0000:3b:00.0",
            "virtio0-input.2",
            "mlx5_async0@pci:0",
            "eth1-TxRx-0",
        ];
        let rows = (40..)
            .zip(names)
            .map(|(number, name)| format!(" {number}:  0  7  PCI-MSI 5-edge  {name}\n"));
        put(proc.join("interrupts"), &rows.collect::<String>());
        for interrupt in 40..46 {
            put(affinity(interrupt), "0-63\n");
        }
        for interrupt in 40..45 {
            put(device.join(format!("device/msi_irqs/{interrupt}")), "msix");
        }
        for queue in 0..2 {
            put(xps(queue), "0\n");
        }
        let slice = |index: usize| {
            let [k_peer, u_peer] = [index, index + 32].map(|cpu| CpuSet::from_iter([cpu]));
            SlicePlan { index, k_peer, u_peer, node: None }
        };
        let plan = Plan {
            usable_cpus: CpuSet::default(),
            placement: Placement::Sibling,
            slices: vec![slice(0), slice(1)],
            queues: vec![],
            notes: vec![],
        };
        let state = || {
            let files = (40..46).map(affinity).chain((0..2).map(xps));
            files
                .map(|file| fs::read_to_string(file).unwrap().trim().to_owned())
                .collect::<Vec<_>>()
        };

        let before = state();
        let mut tuning = Tuning::default();
        tuning.steer_in(&proc, &device, "eth0", &plan);
        assert_eq!(state(), ["0-63", "0", "1", "0", "0-63", "0-63", "1,0", "2,0"]);
        drop(tuning);
        assert_eq!(state(), before);
    }
}
