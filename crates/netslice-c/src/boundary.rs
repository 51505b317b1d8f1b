//! The FFI boundary: checks pointers, and turns failures into error codes.
//!
//! Pointers arrive as optional references or as the types here. Only C can make those types, so the
//! promises in `netslice.h` are their invariants, and the functions that take them need no
//! `unsafe`.

use netslice::cli::clap::{Args, FromArgMatches};
use netslice::{Error, guest};
use std::any::TypeId;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::{Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant};

/// The four `NETSLICE_E*` codes, with their messages.
#[derive(Debug)]
pub enum Failure {
    Refused(Box<Error>),
    Misuse(&'static str),
    Interrupted,
    Ended,
}

pub type Outcome<T = c_int> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure::Refused(error.into())
    }
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

impl Failure {
    /// Stores the message for `netslice_error`, and returns the code.
    #[cold]
    pub fn report(self) -> c_int {
        let (code, text) = match self {
            Failure::Refused(error) => (-1, error.to_string()),
            Failure::Misuse(what) => (-2, format!("misuse: {what}")),
            Failure::Interrupted => (-3, "the wait was interrupted".into()),
            Failure::Ended => (-4, "the end has been reached".into()),
        };
        let _ = MESSAGE.try_with(|message| message.replace(c_string(text)));
        code
    }
}

pub fn c_string(text: String) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn netslice_error() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Like [`call`], for a function that returns 0 on success.
#[inline]
pub fn call_void(body: impl FnOnce() -> Outcome<()>) -> c_int {
    call(|| {
        body()?;
        Ok(0)
    })
}

/// Runs the body of an exported function, and turns a failure or a panic into its error code.
#[inline]
pub fn call(body: impl FnOnce() -> Outcome) -> c_int {
    guest::contain(body).unwrap_or_else(|error| Err(error.into())).unwrap_or_else(Failure::report)
}

#[inline]
pub fn require(holds: bool, otherwise: &'static str) -> Outcome<()> {
    if holds { Ok(()) } else { Err(Failure::Misuse(otherwise)) }
}

pub const NULL: Failure = Failure::Misuse("a pointer is NULL");

/// An output parameter, which may be NULL.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// A value with its type's ID in front, so that a handle of another kind is recognised.
#[repr(C)]
struct Tagged<T> {
    kind: TypeId,
    value: T,
}

/// An opaque pointer. It is NULL, or from [`Handle::make`] for some type and not yet freed.
#[repr(transparent)]
pub struct Handle<T>(*mut Tagged<T>);

impl<T: Sync + 'static> Handle<T> {
    /// Boxes the result of `make`, and stores its handle in `out`. Stores NULL if `make` fails.
    pub fn make(out: Out<Self>, make: impl FnOnce() -> Outcome<T>) -> Outcome<()> {
        let out = out.ok_or(NULL)?.write(Handle(std::ptr::null_mut()));
        out.0 = Box::into_raw(Box::new(Tagged { kind: TypeId::of::<T>(), value: make()? }));
        Ok(())
    }

    #[inline]
    pub fn get(&self) -> Outcome<&T> {
        // SAFETY: every handle starts with its kind.
        let kind = unsafe { self.0.cast::<TypeId>().as_ref() }.ok_or(NULL)?;
        require(*kind == TypeId::of::<T>(), "that is a handle of another kind")?;
        // SAFETY: the kind shows that the pointer is to a live `Tagged<T>`, which is only shared.
        Ok(unsafe { &(*self.0).value })
    }

    /// Frees the handle and returns its value, unless `is_idle` finds that another call is using
    /// it.
    pub fn take(self, is_idle: impl FnOnce(&T) -> bool) -> Outcome<T> {
        require(is_idle(self.get()?), BUSY)?;
        // SAFETY: `make` boxed the value, and the caller gives the handle up.
        Ok(unsafe { Box::from_raw(self.0) }.value)
    }
}

const BUSY: &str = "another call is using that handle";

/// Takes a handle's lock without waiting. The lock exists only to detect overlapping calls.
#[inline]
pub fn try_exclusive<T>(lock: &Mutex<T>) -> Outcome<MutexGuard<'_, T>> {
    lock.try_lock().map_err(|error| match error {
        TryLockError::WouldBlock => Failure::Misuse(BUSY),
        TryLockError::Poisoned(_) => Failure::Misuse("that handle has failed; close it"),
    })
}

pub fn is_idle<T>(lock: &Mutex<T>) -> bool {
    !matches!(lock.try_lock(), Err(TryLockError::WouldBlock))
}

/// NULL, or a string that ends with NUL.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Outcome<&str> {
        if self.0.is_null() {
            return Err(NULL);
        }
        // SAFETY: a `Text` that is not NULL points to a NUL-terminated string.
        let text = unsafe { CStr::from_ptr(self.0) };
        text.to_str().map_err(|_| Failure::Misuse("a string is not UTF-8"))
    }

    /// Like [`get`](Self::get), for a string that may be NULL.
    pub fn optional(&self) -> Outcome<Option<&str>> {
        (!self.0.is_null()).then(|| self.get()).transpose()
    }

    /// Parses the string as command-line flags. NULL means no flags.
    pub fn flags<Flags: Args + FromArgMatches>(&self) -> Outcome<Flags> {
        let text = self.optional()?.unwrap_or_default();
        Ok(netslice::cli::parse_flags(text.split_whitespace())?)
    }
}

/// # Safety
/// Unless `start` is NULL, `len` elements there are the caller's to read for `'a`.
#[inline]
pub unsafe fn array<'a, T>(start: *const T, len: usize) -> Outcome<&'a [T]> {
    // SAFETY: the caller vouches for the elements, and `checked` has refused NULL.
    checked(start.cast_mut(), len).map(|all| unsafe { &*all })
}

/// # Safety
/// As for [`array`], and to write too.
#[inline]
pub unsafe fn array_mut<'a, T>(start: *mut T, len: usize) -> Outcome<&'a mut [T]> {
    // SAFETY: the caller vouches for the elements, and `checked` has refused NULL.
    checked(start, len).map(|all| unsafe { &mut *all })
}

#[inline]
fn checked<T>(start: *mut T, len: usize) -> Outcome<*mut [T]> {
    require(len <= c_int::MAX as usize, "a length is too large")?;
    let start = if len == 0 { std::ptr::dangling_mut() } else { start };
    if start.is_null() { Err(NULL) } else { Ok(std::ptr::slice_from_raw_parts_mut(start, len)) }
}

/// A timeout that reads the clock only once the call has to wait.
pub struct Deadline {
    /// `None` for no limit.
    timeout: Option<Duration>,
    started: Option<Instant>,
}

impl Deadline {
    #[inline]
    pub fn after(milliseconds: c_int) -> Self {
        Deadline { timeout: milliseconds.try_into().ok().map(Duration::from_millis), started: None }
    }

    pub fn left(&mut self) -> Option<Duration> {
        let timeout = self.timeout?;
        Some(timeout.saturating_sub(self.started.get_or_insert_with(Instant::now).elapsed()))
    }
}

/// `struct netslice_account`.
#[repr(transparent)]
pub struct Account([u64; 8]);

pub fn store_account(out: Out<Account>, account: &netslice::Account) {
    let &netslice::Account { received, created, sent, consumed, held, missed, copied, .. } =
        account;
    let all = [received, created, sent, consumed, held, account.total_dropped(), missed, copied];
    if let Some(out) = out {
        out.write(Account(all));
    }
}
