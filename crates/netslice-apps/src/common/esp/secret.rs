//! Containers for key material, which are never printed and are wiped on drop.

use std::fmt;
use std::ops::{Deref, DerefMut};
use zeroize::Zeroizing;

/// The bytes of a key.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    /// The key's bytes. Callers must not copy or print them.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }

    /// A secret of `len` bytes that `fill` writes in place.
    pub fn filled<E>(len: usize, fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Self, E> {
        let mut secret = Secret::from(vec![0; len]);
        fill(&mut secret.0)?;
        Ok(secret)
    }

    /// A secret from the system's random number generator.
    pub fn random(len: usize) -> netslice::Result<Self> {
        use ring::rand::{SecureRandom, SystemRandom};
        Self::filled(len, |bytes| SystemRandom::new().fill(bytes))
            .map_err(|_| netslice::Error::new("the system", "it has no random numbers"))
    }
}

impl From<Vec<u8>> for Secret {
    fn from(bytes: Vec<u8>) -> Self {
        Secret(bytes.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("(secret)")
    }
}

/// Wraps a type that holds a key and does not wipe it. On drop, a blank value is written over it.
pub struct Wiped<T> {
    value: Box<T>,
    blank: Option<Box<T>>,
}

impl<T> Wiped<T> {
    pub fn new(value: T, blank: T) -> Self {
        Wiped { value: value.into(), blank: Some(blank.into()) }
    }
}

impl<T> Deref for Wiped<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Wiped<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Wiped<T> {
    fn drop(&mut self) {
        if let Some(blank) = self.blank.take() {
            *self.value = *blank;
            std::hint::black_box(&*self.value);
        }
    }
}
