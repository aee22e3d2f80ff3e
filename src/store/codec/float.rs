//! The floating-point types that a block can be derived in.

use crate::tensor::Dtype;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Float {
    BF16 = 0,
    F16 = 1,
    F32 = 2,
}

impl Float {
    const ALL: [Self; 3] = [Self::BF16, Self::F16, Self::F32];

    pub fn of(dtype: Dtype) -> Option<Self> {
        Self::ALL.into_iter().find(|float| float.dtype() == dtype)
    }

    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.get(usize::from(code)).copied()
    }

    fn dtype(self) -> Dtype {
        [Dtype::BF16, Dtype::F16, Dtype::F32][self as usize]
    }

    pub fn width(self) -> usize {
        self.dtype().block_bytes()
    }

    pub fn mantissa_bits(self) -> u32 {
        [7, 10, 23][self as usize]
    }

    pub fn exponent_bias(self) -> i32 {
        [127, 15, 127][self as usize]
    }

    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        self.dtype().decoder().expect("a float has a decoder")(bytes, values);
    }

    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        self.dtype().encoder().expect("a float has an encoder")(values, bytes);
    }

    /// The bytes of `count` elements, or of all if there are fewer, spread evenly over a block.
    pub fn sample(self, block: &[u8], count: usize) -> Vec<u8> {
        // An odd step visits every column of a matrix with an even width.
        let step = ((block.len() / self.width() / count).max(1) - 1) | 1;
        let mut sample = Vec::with_capacity(count * self.width());
        block.chunks_exact(self.width()).step_by(step).take(count).for_each(|element| sample.extend(element));
        sample
    }

    pub fn values(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.width()];
        self.decode(bytes, &mut values);
        values
    }
}

/// The bits of a float that is `W` bytes wide.
#[inline(always)]
pub fn load<const W: usize>(bytes: [u8; W]) -> u32 {
    if W == 2 {
        u16::from_le_bytes([bytes[0], bytes[1]]).into()
    } else {
        u32::from_le_bytes(std::array::from_fn(|i| bytes[i]))
    }
}

#[inline(always)]
pub fn store<const W: usize>(number: u32) -> [u8; W] {
    std::array::from_fn(|i| number.to_le_bytes()[i])
}
