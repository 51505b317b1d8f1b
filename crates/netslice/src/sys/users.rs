//! Users and groups by name.

use std::ffi::CString;
use std::mem::MaybeUninit;

type Lookup<Entry> = unsafe extern "C" fn(
    *const libc::c_char,
    *mut Entry,
    *mut libc::c_char,
    usize,
    *mut *mut Entry,
) -> i32;

/// The ID for `name`, which may also be the number itself.
fn find<Entry>(name: &str, lookup: Lookup<Entry>, id: fn(&Entry) -> u32) -> Option<u32> {
    if let Ok(number) = name.parse() {
        return Some(number);
    }
    let name = CString::new(name).ok()?;
    let mut entry = MaybeUninit::uninit();
    let mut strings = vec![0; 1 << 20];
    let mut found = std::ptr::null_mut();
    // SAFETY: the buffers are as long as is said, and `found` is null or the filled-in `entry`.
    unsafe {
        lookup(name.as_ptr(), entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &mut found);
        found.as_ref().map(id)
    }
}

pub fn user_id(name: &str) -> Option<u32> {
    find(name, libc::getpwnam_r, |user| user.pw_uid)
}

pub fn group_id(name: &str) -> Option<u32> {
    find(name, libc::getgrnam_r, |group| group.gr_gid)
}
