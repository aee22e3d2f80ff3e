//! Compiles one kernel body for each instruction set and picks at run time.

pub use fearless_simd::Level;

/// The widest instruction set that this processor has. `SCRUPLE_SIMD=avx2` or `baseline` lowers
/// it, which is how the tests show that every level gives the same bytes.
pub fn level() -> Level {
    static LEVEL: std::sync::LazyLock<Level> = std::sync::LazyLock::new(|| {
        let best = Level::new();
        match std::env::var("SCRUPLE_SIMD").as_deref() {
            Ok("baseline") => Level::baseline(),
            #[cfg(target_arch = "x86_64")]
            Ok("avx2") => best.as_avx2().map_or(best, Level::Avx2),
            _ => best,
        }
    });
    *LEVEL
}

/// Runs a block with the widest vectors available. Functions that it calls must be
/// `#[inline(always)]` to be compiled for them too.
macro_rules! vectorized {
    ($($body:tt)*) => {
        fearless_simd::dispatch!($crate::tensor::simd::level(), _ => { $($body)* })
    };
}

pub(crate) use vectorized;
