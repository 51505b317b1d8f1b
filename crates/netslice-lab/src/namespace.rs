//! A network namespace that lives as long as its handle.
#![allow(unsafe_code)]

use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::process::{getegid, geteuid};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;
use std::{fs, io};

/// Makes this process the root of a new user namespace, where it may create [`Namespace`]s. The
/// process must have no other thread.
pub fn enter_user_namespace() -> io::Result<()> {
    let user = geteuid().as_raw();
    let group = getegid().as_raw();
    // A thread that has been joined is still counted by the kernel for a moment.
    let is_alone = || fs::read_dir("/proc/self/task").map_or(true, |threads| threads.count() == 1);
    crate::wait_until("other threads to end", is_alone)?;
    // SAFETY: the flags do not include `FILES`, so all threads keep one descriptor table.
    unsafe { unshare_unsafe(UnshareFlags::NEWUSER) }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {group} 1"))
}

/// Makes `command` die with the thread that spawns it.
pub(crate) fn tie_to_parent(command: &mut Command) {
    let tie = || Ok(rustix::process::set_parent_process_death_signal(Some(crate::Signal::KILL))?);
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(tie) };
}

/// A device's packet counters, from `/proc/net/dev`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// The packets that the device has received.
    pub received: u64,
    /// The packets that the device has sent.
    pub sent: u64,
}

/// A private network namespace. Its devices stay silent until they are given an address.
#[derive(Clone, Debug)]
pub struct Namespace(pub(crate) Arc<OwnedFd>);

impl Namespace {
    /// Makes a namespace. The caller needs `CAP_SYS_ADMIN`, or must have called [`enter_user_namespace`].
    pub fn new() -> io::Result<Self> {
        let this = on_own_thread(|| {
            // SAFETY: the flags do not include `FILES`, so all threads keep one descriptor table.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            Ok(Namespace(Arc::new(fs::File::open("/proc/thread-self/ns/net")?.into())))
        })?;
        // These turn off link-local addresses, DAD and router solicitations. Writing them fails
        // harmlessly on a kernel without IPv6, or where /proc/sys is read-only.
        for (name, value) in
            [("addr_gen_mode", "1"), ("accept_dad", "0"), ("router_solicitations", "0")]
        {
            let _ = this.sysctl(&format!("ipv6/conf/default/{name}"), value);
        }
        Ok(this)
    }

    /// Runs `work` on a thread inside the namespace. Its sockets and threads stay there.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
        on_own_thread(|| {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?;
            work()
        })
    }

    /// A command that runs inside the namespace, with a `/sys` that shows its devices if possible.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let namespace = Arc::clone(&self.0);
        let enter = move || {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
            let _ = mount_own_sysfs();
            Ok(())
        };
        // SAFETY: the closure makes only system calls, which are allowed between fork and exec.
        unsafe { command.pre_exec(enter) };
        command
    }

    /// Runs a command line, split at spaces, and returns its standard output if it succeeds.
    pub fn output(&self, line: &str) -> io::Result<String> {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().unwrap_or_default());
        Ok(crate::Process::spawn(command.args(words))?.wait()?.success()?.stdout)
    }

    /// Writes a setting under `/proc/sys/net`.
    pub fn sysctl(&self, name: &str, value: &str) -> io::Result<()> {
        self.run(|| fs::write(format!("/proc/sys/net/{name}"), value))
    }

    /// Reads a file under `/proc/net`.
    pub fn proc_net(&self, file: &str) -> io::Result<String> {
        self.run(|| fs::read_to_string(format!("/proc/thread-self/net/{file}")))
    }

    /// The kernel's counters for `device`.
    pub fn counters(&self, device: &str) -> io::Result<Counters> {
        let table = self.proc_net("dev")?;
        let label = format!("{device}:");
        let row = table.lines().find_map(|line| line.trim_start().strip_prefix(&label));
        let column = |index| row?.split_whitespace().nth(index)?.parse().ok();
        match (column(1), column(9)) {
            (Some(received), Some(sent)) => Ok(Counters { received, sent }),
            _ => Err(io::Error::other(format!("no counters for {device}"))),
        }
    }
}

/// Mounts a `/sys` that shows the current network namespace, in a mount namespace of its own.
fn mount_own_sysfs() -> rustix::io::Result<()> {
    // SAFETY: the flags do not include `FILES`, so all threads keep one descriptor table.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change(c"/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount(c"sysfs", c"/sys", c"sysfs", MountFlags::empty(), None)
}

/// A namespace belongs to a thread, so `work` gets a new one and the caller's stays where it is.
fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let outcome = std::thread::scope(|scope| scope.spawn(work).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
