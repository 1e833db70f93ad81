//! Sequential access to the fields of a C struct.

/// Appends fields.
#[derive(Default)]
pub(super) struct Writer(pub Vec<u8>);

impl Writer {
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn zeros(&mut self, count: usize) -> &mut Self {
        self.0.resize(self.0.len() + count, 0);
        self
    }

    /// Appends `bytes` as a field of `size`, which is no smaller.
    pub fn padded(&mut self, bytes: &[u8], size: usize) -> &mut Self {
        self.bytes(bytes).zeros(size - bytes.len())
    }

    pub fn u16(&mut self, value: u16) -> &mut Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.bytes(&value.to_ne_bytes())
    }
}

/// Takes fields from the front. Past the end it reads zeros.
pub(super) struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> &'a [u8] {
        let (taken, rest) = self.0.split_at(count.min(self.0.len()));
        self.0 = rest;
        taken
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        self.take(N).try_into().unwrap_or([0; N])
    }

    pub fn u8(&mut self) -> u8 {
        self.array::<1>()[0]
    }

    pub fn u16(&mut self) -> u16 {
        u16::from_ne_bytes(self.array())
    }

    pub fn u32(&mut self) -> u32 {
        u32::from_ne_bytes(self.array())
    }

    pub fn u64(&mut self) -> u64 {
        u64::from_ne_bytes(self.array())
    }

    pub fn be16(&mut self) -> u16 {
        u16::from_be_bytes(self.array())
    }

    pub fn be32(&mut self) -> u32 {
        u32::from_be_bytes(self.array())
    }

    pub fn be64(&mut self) -> u64 {
        u64::from_be_bytes(self.array())
    }
}
