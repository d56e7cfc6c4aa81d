//! Keys and values as the 8-byte words that a table stores.

/// A key's first word should differ between most keys: lookups use it to pick a slot.
pub trait Words: Copy {
    const LEN: usize;

    fn word(&self, index: usize) -> u64;

    fn from_words(word: impl Fn(usize) -> u64) -> Self;
}

impl Words for () {
    const LEN: usize = 0;

    fn word(&self, _: usize) -> u64 {
        0
    }

    #[inline(always)]
    fn from_words(_: impl Fn(usize) -> u64) {}
}

impl Words for u64 {
    const LEN: usize = 1;

    #[inline(always)]
    fn word(&self, _: usize) -> u64 {
        *self
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        word(0)
    }
}

impl<A: Words, B: Words> Words for (A, B) {
    const LEN: usize = A::LEN + B::LEN;

    #[inline(always)]
    fn word(&self, index: usize) -> u64 {
        if index < A::LEN { self.0.word(index) } else { self.1.word(index - A::LEN) }
    }

    #[inline(always)]
    fn from_words(word: impl Fn(usize) -> u64) -> Self {
        (A::from_words(&word), B::from_words(|index| word(A::LEN + index)))
    }
}
