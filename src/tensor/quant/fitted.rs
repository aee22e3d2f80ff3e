//! Encodes blocks by search: weighs their values, fits each run, then fits the runs' scales to
//! the block's. The weights are those of ggml's own encoders, so that errors compare.

use fearless_simd::{Simd, dispatch, f32x16, prelude::*};
use half::f16;

use super::search::{Best, LANES, Levels, Line, MAX_RUN, Tile, ratio, round};
use crate::tensor::Dtype;
use crate::tensor::simd::level;

type Lanes = [f32; LANES];

/// What a value's error counts for when no importance is given.
#[derive(Clone, Copy)]
pub enum Plain {
    Square,
    Magnitude,
    /// Its magnitude plus its run's root mean square.
    Spread,
}

pub struct Scheme {
    pub dtype: Dtype,
    pub run: usize,
    pub levels: Levels,
    /// The range of the whole numbers that a block's scale is multiplied by, if it has several runs.
    pub multiples: Option<[f32; 2]>,
    pub plain: Plain,
    /// Importance is multiplied by `sqrt(this * the block's mean square + value²)`, if it is given.
    pub variance_factor: Option<f32>,
    pub pack: fn(&Fitted, &mut [u8]),
}

/// One block. A value is `scale * scales[run] * level - minimum * minimums[run]`.
pub struct Fitted<'a> {
    pub scale: f16,
    pub minimum: f16,
    pub scales: &'a [i8],
    pub minimums: &'a [i8],
    /// Counted from the lowest level.
    pub codes: &'a [u8],
}

/// Combines each `group` neighbouring lanes, and gives all of them the result.
#[inline(always)]
fn across<S: Simd>(simd: S, lanes: f32x16<S>, group: usize, combine: impl Fn(f32, f32) -> f32) -> f32x16<S> {
    let mut lanes: Lanes = lanes.into();
    for lanes in lanes.chunks_exact_mut(group) {
        let mut result = lanes[0];
        for &lane in &lanes[1..] {
            result = combine(result, lane);
        }
        lanes.fill(result);
    }
    f32x16::from_slice(simd, &lanes)
}

/// Rounds to the nearest f16 that is not infinite.
#[inline(always)]
pub fn to_half<S: Simd>(simd: S, lanes: f32x16<S>) -> f32x16<S> {
    let mut lanes: Lanes = lanes.into();
    for lane in &mut lanes {
        // A number with this exponent has its last place where the f16 has, so adding it rounds.
        let rounder = f32::from_bits(((lane.to_bits() >> 23 & 0xff).clamp(113, 143) + 13) << 23 | 1 << 22);
        *lane = (*lane + rounder) - rounder;
    }
    f32x16::from_slice(simd, &lanes)
}

/// Each run's line as whole multiples of its block's.
#[derive(Clone, Copy)]
struct Shared<S: Simd> {
    block: Line<S>,
    multiples: Line<S>,
}

impl<S: Simd> Shared<S> {
    #[inline(always)]
    fn line(&self) -> Line<S> {
        self.block.times(self.multiples)
    }
}

impl Scheme {
    fn runs_per_block(&self) -> usize {
        self.dtype.block_elements() / self.run
    }

    /// Where multiples are few, a slightly other block scale may lie nearer to the runs that matter.
    #[inline(always)]
    fn best_divisor<S: Simd>(
        &self,
        simd: S,
        tile: &Tile<S>,
        line: Line<S>,
        first: f32x16<S>,
        [low, high]: [f32; 2],
    ) -> f32x16<S> {
        let (curvature, mut best) = (tile.sums(line).qq, Best::new(simd));
        for step in 0..10 {
            let scale = to_half(simd, first * (0.976 + 0.012 * step as f32));
            let miss = line.scale - scale * round(ratio(line.scale, scale)).max(low).min(high);
            best.offer(Line { scale, offset: scale }, across(simd, curvature * miss * miss, LANES, |a, b| a + b));
        }
        best.line.scale
    }

    #[inline(always)]
    fn share<S: Simd>(&self, simd: S, tile: &Tile<S>, line: Line<S>, [low, high]: [f32; 2]) -> Shared<S> {
        let (group, has_offset) = (self.runs_per_block(), matches!(self.levels, Levels::Offset { .. }));
        let farther = |a: f32, b: f32| if b.abs() > a.abs() { b } else { a };
        let mut block = Line {
            scale: to_half(simd, across(simd, line.scale, group, farther) / if low < 0.0 { low } else { high }),
            offset: to_half(simd, across(simd, line.offset, group, farther) / high),
        };
        if self.run == 16 && high < 32.0 {
            block.scale = self.best_divisor(simd, tile, line, block.scale, [low, high]);
        }
        let nearest = round(ratio(line.scale, block.scale));
        let mean_level = if has_offset { ratio(tile.sums(line).q, tile.total_weight) } else { line.offset };
        let mut best = Best::new(simd);
        for tried in 0..if has_offset { 6 } else { 3 } {
            let scale = (nearest + [0.0, -1.0, 1.0][tried % 3]).max(low).min(high);
            // The offset moves with the scale, so that the middle of the run stays put.
            let offset = ratio(line.offset + (line.scale - scale * block.scale) * mean_level, block.offset);
            let multiples = Line { scale, offset: round(offset + [-0.5, 0.5][tried / 3]).max(0.0).min(high) };
            best.offer(multiples, tile.sums(Shared { block, multiples }.line()).error());
        }

        // With the multiples and codes settled, the block's own two numbers are a least-squares fit.
        let mut shared = Shared { block, multiples: best.line };
        let (sums, Line { scale: s, offset: m }) = (tile.sums(shared.line()), shared.multiples);
        let mut totals = [
            s * s * sums.qq,
            s * m * sums.q,
            m * m * tile.total_weight,
            s * sums.rq * sums.unit,
            m * sums.r * sums.unit,
        ];
        for total in &mut totals {
            *total = across(simd, *total, group, |a, b| a + b);
        }
        let [ss, sm, mm, sr, mr] = totals;
        let determinant = ss * mm - sm * sm;
        let is_posed = determinant.simd_gt(ss * mm * 1e-4);
        let offset = to_half(simd, is_posed.select(block.offset + (ss * mr - sm * sr) / determinant, block.offset));
        shared.block =
            Line { scale: to_half(simd, block.scale + ratio(sr - sm * (offset - block.offset), ss)), offset };
        shared
    }

    /// Up to sixteen runs, with element `i` of every run in vector `i`.
    #[inline(always)]
    fn transpose<S: Simd>(&self, simd: S, values: &[f32]) -> [f32x16<S>; MAX_RUN] {
        #[inline(always)]
        fn fill<const RUN: usize>(columns: &mut [Lanes; MAX_RUN], values: &[f32]) {
            for (lane, run) in (0..LANES).zip(values.as_chunks::<RUN>().0) {
                for at in 0..RUN {
                    columns[at][lane] = run[at];
                }
            }
        }
        let mut columns = [[0.0; LANES]; MAX_RUN];
        if self.run == MAX_RUN {
            fill::<MAX_RUN>(&mut columns, values)
        } else {
            fill::<16>(&mut columns, values)
        }
        let mut vectors = [f32x16::splat(simd, 0.0); MAX_RUN];
        for (vector, column) in vectors.iter_mut().zip(&columns) {
            *vector = f32x16::from_slice(simd, column);
        }
        vectors
    }

    #[inline(always)]
    fn encode_tile<S: Simd>(&self, simd: S, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let (columns, group, one) = (self.transpose(simd, values), self.runs_per_block(), f32x16::splat(simd, 1.0));
        let (columns, mut weights) = (&columns[..self.run], self.transpose(simd, importance.unwrap_or_default()));
        let mut energy = f32x16::splat(simd, 0.0);
        for &value in columns {
            energy += value * value;
        }
        // ggml takes the mean square of the row for its 32-value types. The tile stands in for the row.
        let extent = if group == 1 && self.levels != Levels::Table { values.len() / self.run } else { group };
        let variance = across(simd, energy, extent, |a, b| a + b) / (extent * self.run) as f32;
        let spread = (energy / self.run as f32).sqrt();
        for (weight, &value) in weights.iter_mut().zip(columns) {
            *weight = match (importance, self.variance_factor, self.plain) {
                (Some(_), Some(factor), _) => *weight * (variance * factor + value * value).sqrt(),
                (Some(_), None, _) => *weight,
                (None, _, Plain::Square) => value * value,
                (None, _, Plain::Magnitude) => value.abs(),
                (None, _, Plain::Spread) => spread + value.abs(),
            };
        }

        let tile = Tile::new(simd, self.levels, columns, &weights[..self.run]);
        let line = tile.fit(self.multiples.is_none());
        let shared = match self.multiples {
            Some(range) => self.share(simd, &tile, line, range),
            None => Shared {
                block: Line { scale: to_half(simd, line.scale), offset: to_half(simd, line.offset) },
                multiples: Line { scale: one, offset: one },
            },
        };
        let mut codes = [0; LANES * MAX_RUN];
        tile.codes(shared.line(), &mut codes);

        // A value that is not finite must reach the scale, where verification finds it.
        let energy: Lanes = across(simd, energy, group, |a, b| a + b).into();
        let [scale, offset]: [Lanes; 2] = [shared.block.scale.into(), shared.block.offset.into()];
        let whole = |lanes: Lanes| lanes.map(|multiple| multiple as i8);
        let (scales, minimums) = (whole(shared.multiples.scale.into()), whole(shared.multiples.offset.into()));
        let blocks =
            bytes.chunks_exact_mut(self.dtype.block_bytes()).zip(codes[..values.len()].chunks_exact(group * self.run));
        for ((bytes, codes), lane) in blocks.zip((0..LANES).step_by(group)) {
            let fitted = Fitted {
                scale: if energy[lane].is_finite() { f16::from_f32_const(scale[lane]) } else { f16::NAN },
                minimum: f16::from_f32_const(0.0 - offset[lane]),
                scales: &scales[lane..lane + group],
                minimums: &minimums[lane..lane + group],
                codes,
            };
            bytes.fill(0);
            (self.pack)(&fitted, bytes);
        }
    }

    /// `importance` has one number for each value.
    pub fn encode(&self, values: &[f32], importance: Option<&[f32]>, bytes: &mut [u8]) {
        let size = LANES * self.run;
        let tiles = values.chunks(size).zip(bytes.chunks_mut(self.dtype.bytes_for(size))).enumerate();
        dispatch!(level(), simd => for (index, (values, bytes)) in tiles {
            self.encode_tile(simd, values, importance.map(|all| &all[index * size..][..values.len()]), bytes);
        });
    }
}
