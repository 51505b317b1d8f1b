//! AES-GCM from the system's Intel IPsec Multi-Buffer library, which is loaded when first needed.
//!
//! Only its code for VAES with AVX-512 is used. Its functions are looked up by name, because the
//! layout of its table of functions differs between versions.

use libloading::Library;
use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::sync::LazyLock;
use zeroize::Zeroize;

/// `struct gcm_key_data`, which has 1,024 bytes in version 1.3. The rest is room for it to grow.
#[repr(C, align(64))]
struct KeyData([u8; 2048]);

/// `struct gcm_context_data`, which has 88 bytes. The rest is room for it to grow.
#[repr(C, align(64))]
struct Scratch([u8; 256]);

type Expand = unsafe extern "C" fn(key: *const u8, expanded: *mut KeyData);
type Crypt = unsafe extern "C" fn(
    key: *const KeyData,
    scratch: *mut Scratch,
    output: *mut u8,
    input: *const u8,
    len: u64,
    nonce: *const u8,
    additional: *const u8,
    additional_len: u64,
    tag: *mut u8,
    tag_len: u64,
);

/// The functions for one size of key.
#[derive(Clone, Copy)]
struct Functions {
    expand: Expand,
    encrypt: Crypt,
    decrypt: Crypt,
}

struct Loaded {
    aes128: Functions,
    aes256: Functions,
    version: String,
    _library: Library,
}

/// A static is never dropped, so the functions stay valid.
static LOADED: LazyLock<Option<Loaded>> = LazyLock::new(load);

#[cfg(target_arch = "x86_64")]
fn has_instructions() -> bool {
    use std::arch::is_x86_feature_detected as has;
    let has_avx512 = has!("avx512f") && has!("avx512dq") && has!("avx512bw") && has!("avx512vl");
    has_avx512 && has!("vaes") && has!("vpclmulqdq") && has!("bmi2")
}

#[cfg(not(target_arch = "x86_64"))]
fn has_instructions() -> bool {
    false
}

fn load() -> Option<Loaded> {
    if !has_instructions() {
        return None;
    }
    // SAFETY: loading the library runs no code that depends on us. The signatures are those of
    // `intel-ipsec-mb.h`, and the version is a static string.
    unsafe {
        let names = ["libIPSec_MB.so.2", "libIPSec_MB.so.1"];
        let library = names.into_iter().find_map(|name| Library::new(name).ok())?;
        let functions = |bits: u32| {
            let name = |action: &str| format!("aes_gcm_{action}_{bits}_vaes_avx512");
            Some(Functions {
                expand: *library.get(name("pre").as_str()).ok()?,
                encrypt: *library.get(name("enc").as_str()).ok()?,
                decrypt: *library.get(name("dec").as_str()).ok()?,
            })
        };
        let version: unsafe extern "C" fn() -> *const c_char =
            *library.get("imb_get_version_str").ok()?;
        Some(Loaded {
            aes128: functions(128)?,
            aes256: functions(256)?,
            version: CStr::from_ptr(version()).to_string_lossy().into_owned(),
            _library: library,
        })
    }
}

/// The library's version, if it is installed and the CPU can run it.
pub fn version() -> Option<&'static str> {
    LOADED.as_ref().map(|loaded| loaded.version.as_str())
}

/// The inputs of GCM besides the key and the message. Each is padded to a block, since the library
/// may load whole blocks.
#[derive(Clone, Copy, Default)]
pub struct Parameters {
    /// The first 12 bytes are the nonce.
    pub nonce: [u8; 16],
    /// The additional authenticated data.
    pub additional: [u8; 16],
    /// How many bytes of `additional` count.
    pub additional_len: usize,
}

/// An expanded AES-GCM key, which is wiped on drop.
pub struct Key {
    data: Box<KeyData>,
    functions: Functions,
}

impl Key {
    /// Returns `None` without the library, and for a key of other than 16 or 32 bytes.
    pub fn new(key: &[u8]) -> Option<Self> {
        let loaded = LOADED.as_ref()?;
        let functions = match key.len() {
            16 => loaded.aes128,
            32 => loaded.aes256,
            _ => return None,
        };
        let mut data = Box::new(KeyData([0; _]));
        // SAFETY: the CPU has the instructions, the key has the function's length, and `data` is
        // large enough and aligned.
        unsafe { (functions.expand)(key.as_ptr(), &mut *data) };
        Some(Key { data, functions })
    }

    /// Encrypts in place, and writes the tag.
    #[inline]
    pub fn encrypt(&self, parameters: &Parameters, message: &mut [u8], tag: &mut [u8; 16]) {
        self.run(self.functions.encrypt, parameters, message, tag);
    }

    /// Decrypts in place, and writes the tag that an authentic message would have come with. The
    /// caller must compare the two, in constant time.
    #[inline]
    pub fn decrypt(&self, parameters: &Parameters, message: &mut [u8], tag: &mut [u8; 16]) {
        self.run(self.functions.decrypt, parameters, message, tag);
    }

    #[inline(always)]
    fn run(&self, crypt: Crypt, parameters: &Parameters, message: &mut [u8], tag: &mut [u8; 16]) {
        let mut scratch = MaybeUninit::<Scratch>::uninit();
        let bytes = message.as_mut_ptr();
        let additional_len = parameters.additional_len.min(parameters.additional.len());
        // SAFETY: the function is for this key's size, and works in place. Each buffer has the
        // length that is given for it, and the function initialises the scratch space itself.
        unsafe {
            crypt(
                &*self.data,
                scratch.as_mut_ptr(),
                bytes,
                bytes,
                message.len() as u64,
                parameters.nonce.as_ptr(),
                parameters.additional.as_ptr(),
                additional_len as u64,
                tag.as_mut_ptr(),
                tag.len() as u64,
            );
        }
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.data.0.zeroize();
    }
}
