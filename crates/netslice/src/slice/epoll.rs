//! One descriptor that stands for all of a slice's queues.
//!
//! Only loops of the user's own get one. A socket that is in an epoll set makes the kernel do a
//! wake-up for every packet, busy or not, so the engine calls `ppoll` when it has to sleep.

use rustix::event::epoll;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use rustix::time::{timerfd_create, timerfd_settime};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

#[derive(Debug)]
pub struct Epoll {
    pub descriptor: OwnedFd,
    timer: OwnedFd,
    armed: bool,
}

impl Epoll {
    pub fn new<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>) -> io::Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let watch = |fd: BorrowedFd<'_>| {
            epoll::add(&epoll, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        };
        watch(timer.as_fd())?;
        descriptors.into_iter().try_for_each(watch)?;
        Ok(Epoll { descriptor: epoll, timer, armed: false })
    }

    /// Makes the descriptor readable after `delay`, whatever the queues do.
    pub fn set_timer(&mut self, delay: Option<Duration>) {
        if delay.is_some() || self.armed {
            self.armed = delay.is_some();
            // Zero would turn the timer off.
            let delay = delay.map(|delay| delay.max(Duration::from_nanos(1)));
            let it_value = delay.and_then(|delay| delay.try_into().ok()).unwrap_or_default();
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
    }
}
