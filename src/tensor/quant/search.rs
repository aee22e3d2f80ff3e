//! Finds the scales and codes that minimise a weighted squared error.
//!
//! Sixteen runs are searched at once, one in each SIMD lane. Every candidate scale is rounded to
//! codes and then refitted by least squares.

use fearless_simd::{Simd, f32x16, prelude::*};

use super::iq4::LEVELS;
use crate::tensor::math::ROUNDER;

pub const LANES: usize = 16;
pub const MAX_RUN: usize = 32;
pub const INDICES: [f32; 16] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// The values that a code can stand for, before scaling.
#[derive(Clone, Copy, PartialEq)]
pub enum Levels {
    /// The whole numbers from `-half` to `half - 1`.
    Centred { half: f32 },
    /// The whole numbers from 0 to `top`, plus an offset that is not positive.
    Offset { top: f32 },
    /// IQ4's table.
    Table,
}

/// A value is `scale * level + offset`.
#[derive(Clone, Copy)]
pub struct Line<S: Simd> {
    pub scale: f32x16<S>,
    pub offset: f32x16<S>,
}

impl<S: Simd> Line<S> {
    #[inline(always)]
    pub fn times(self, multiples: Self) -> Self {
        Self { scale: self.scale * multiples.scale, offset: self.offset * multiples.offset }
    }
}

/// Weighted sums over a run of its levels `q` and their errors `r`, in units of the line's scale.
#[derive(Clone, Copy)]
pub struct Sums<S: Simd> {
    pub q: f32x16<S>,
    pub qq: f32x16<S>,
    pub r: f32x16<S>,
    pub rq: f32x16<S>,
    rr: f32x16<S>,
    /// The scale, or one where that is zero.
    pub unit: f32x16<S>,
}

impl<S: Simd> Sums<S> {
    #[inline(always)]
    pub fn error(&self) -> f32x16<S> {
        self.rr * self.unit * self.unit
    }
}

pub struct Tile<'a, S: Simd> {
    simd: S,
    levels: Levels,
    /// Element `i` of every run, and its weight.
    values: &'a [f32x16<S>],
    weights: &'a [f32x16<S>],
    pub total_weight: f32x16<S>,
    /// The weighted sum of squares.
    energy: f32x16<S>,
}

#[inline(always)]
pub fn round<S: Simd>(value: f32x16<S>) -> f32x16<S> {
    value + ROUNDER - ROUNDER
}

/// Zero where the divisor is.
#[inline(always)]
pub fn ratio<S: Simd>(dividend: f32x16<S>, divisor: f32x16<S>) -> f32x16<S> {
    divisor.simd_eq(0.0).select(divisor, dividend / divisor)
}

/// The entry of `outputs` for the nearest level of IQ4's table.
#[inline(always)]
pub fn look_up<S: Simd>(simd: S, position: f32x16<S>, outputs: &[f32; 16]) -> f32x16<S> {
    let mut found = f32x16::splat(simd, outputs[0]);
    for above in 1..16 {
        let boundary = (LEVELS[above - 1] + LEVELS[above]) / 2.0;
        found = position.simd_gt(boundary).select(f32x16::splat(simd, outputs[above]), found);
    }
    found
}

/// The best of several tries, lane by lane.
pub struct Best<S: Simd> {
    error: f32x16<S>,
    pub line: Line<S>,
}

impl<S: Simd> Best<S> {
    #[inline(always)]
    pub fn new(simd: S) -> Self {
        let zero = f32x16::splat(simd, 0.0);
        Self { error: f32x16::splat(simd, f32::INFINITY), line: Line { scale: zero, offset: zero } }
    }

    #[inline(always)]
    pub fn offer(&mut self, line: Line<S>, error: f32x16<S>) {
        let wins = error.simd_lt(self.error);
        self.error = wins.select(error, self.error);
        self.line = Line {
            scale: wins.select(line.scale, self.line.scale),
            offset: wins.select(line.offset, self.line.offset),
        };
    }
}

impl<'a, S: Simd> Tile<'a, S> {
    #[inline(always)]
    pub fn new(simd: S, levels: Levels, values: &'a [f32x16<S>], weights: &'a [f32x16<S>]) -> Self {
        let [mut total_weight, mut energy] = [f32x16::splat(simd, 0.0); 2];
        for (&value, &weight) in values.iter().zip(weights) {
            (total_weight, energy) = (total_weight + weight, energy + weight * value * value);
        }
        Self { simd, levels, values, weights, total_weight, energy }
    }

    #[inline(always)]
    fn all(&self, value: f32) -> f32x16<S> {
        f32x16::splat(self.simd, value)
    }

    /// The lowest and highest whole level. A line of scale zero has only one.
    #[inline(always)]
    fn limits(&self, line: Line<S>) -> [f32x16<S>; 3] {
        let (low, high) = match self.levels {
            Levels::Centred { half } => (-half, half - 1.0),
            Levels::Offset { top } => (0.0, top),
            Levels::Table => (0.0, 1.0),
        };
        let is_flat = line.scale.simd_eq(0.0);
        let zero = self.all(0.0);
        [
            is_flat.select(zero, self.all(low)),
            is_flat.select(zero, self.all(high)),
            is_flat.select(self.all(1.0), line.scale),
        ]
    }

    #[inline(always)]
    pub fn sums(&self, line: Line<S>) -> Sums<S> {
        let ([low, high, unit], zero) = (self.limits(line), self.all(0.0));
        let (inverse, [mut q, mut qq, mut r, mut rq, mut rr]) = (self.all(1.0) / unit, [zero; 5]);
        if let Levels::Offset { .. } = self.levels {
            for (&value, &weight) in self.values.iter().zip(self.weights) {
                let position = (value - line.offset) * inverse;
                let level = round(position.max(low).min(high));
                let (miss, weighted) = (position - level, weight * level);
                let weighted_miss = weight * miss;
                (q, qq, r) = (q + weighted, qq + weighted * level, r + weighted_miss);
                (rq, rr) = (rq + weighted * miss, rr + weighted_miss * miss);
            }
        } else {
            // Without an offset, the errors follow from two sums and the run's energy.
            let mut qx = zero;
            macro_rules! add_up {
                (|$position:ident| $level:expr) => {
                    for (&value, &weight) in self.values.iter().zip(self.weights) {
                        let $position = value * inverse;
                        let level = $level;
                        let weighted = weight * level;
                        (qq, qx) = (qq + weighted * level, qx + weighted * $position);
                    }
                };
            }
            match self.levels {
                Levels::Table => add_up!(|position| look_up(self.simd, position, &LEVELS) * high),
                _ => add_up!(|position| round(position.max(low).min(high))),
            }
            (rq, rr) = (qx - qq, self.energy * inverse * inverse - qx - (qx - qq));
        }
        Sums { q, qq, r, rq, rr, unit }
    }

    /// Offers the line that best fits the codes which `line` gives.
    #[inline(always)]
    fn refit(&self, line: Line<S>, best: &mut Best<S>) {
        let (Sums { q, qq, r, rq, rr, unit }, total, zero) = (self.sums(line), self.total_weight, self.all(0.0));
        let mut shift = zero;
        if matches!(self.levels, Levels::Offset { .. }) {
            let determinant = qq * total - q * q;
            let is_posed = determinant.simd_gt(qq * total * 1e-4);
            shift = is_posed.select((qq * r - q * rq) / determinant, zero).min((zero - line.offset) / unit);
        }
        let stretch = ratio(rq - shift * q, qq);
        let error = rr - stretch * (rq - shift * q) - shift * (r * 2.0 - shift * total);
        let fitted = Line { scale: line.scale + stretch * unit, offset: (line.offset + shift * unit).min(zero) };
        best.offer(fitted, error * unit * unit);
    }

    /// A line that is not final will be rounded to a multiple of another, so a coarser search serves.
    #[inline(always)]
    pub fn fit(&self, is_final: bool) -> Line<S> {
        let zero = self.all(0.0);
        let (mut least, mut most) = (zero, self.values[0]);
        for &value in self.values {
            (least, most) = (least.min(value), most.max(value));
        }
        let peak = most.simd_gt(zero - least).select(most, least);
        // Each candidate is how many levels the span covers: (first, step, count).
        let (span, offset, candidates) = match self.levels {
            Levels::Centred { half } if half > 16.0 => (peak, zero, [(-half - 0.3, 0.25, 10), (0.0, 0.0, 0)]),
            Levels::Centred { half } if !is_final => (peak, zero, [(-half - 0.9, 0.18, 11), (0.0, 0.0, 0)]),
            Levels::Centred { half } => (peak, zero, [(-half - 0.9, 0.15, 15), (half - 1.0, 0.3, 2)]),
            Levels::Offset { top } if top > 3.0 && !is_final => {
                (most - least, least, [(top - 1.1, 0.22, 10), (0.0, 0.0, 0)])
            }
            Levels::Offset { top } => (most - least, least, [(top - 1.2, 0.15, 15), (0.0, 0.0, 0)]),
            Levels::Table => (peak, zero, [(-139.0, 4.0, 9), (107.0, 6.0, 3)]),
        };
        let (mut best, mut rounds) = (Best::new(self.simd), 0);
        let [(_, _, first), (_, _, second)] = candidates;
        // The last rounds start from the best line so far. One loop keeps the code small.
        while rounds < first + second + 2 {
            let ((start, step, _), at) =
                if rounds < first { (candidates[0], rounds) } else { (candidates[1], rounds - first) };
            let tried = Line { scale: span * (1.0 / (start + step * at as f32)), offset };
            self.refit(if rounds < first + second { tried } else { best.line }, &mut best);
            rounds += 1;
        }
        best.line
    }

    /// Writes each run's codes, counted from the lowest level, one run after another.
    #[inline(always)]
    pub fn codes(&self, line: Line<S>, codes: &mut [u8; LANES * MAX_RUN]) {
        let [low, high, unit] = self.limits(line);
        let (inverse, run) = (self.all(1.0) / unit, self.values.len());
        for (at, &value) in self.values.iter().enumerate() {
            let position = (value - line.offset) * inverse;
            let code = match self.levels {
                Levels::Centred { half } => round(position.max(low).min(high)) + half,
                Levels::Offset { .. } => position.max(low).min(high),
                Levels::Table => look_up(self.simd, position, &INDICES),
            };
            let shifted: [f32; LANES] = (code + ROUNDER).into();
            for (lane, code) in shifted.iter().enumerate() {
                codes[(lane * run + at) % (LANES * MAX_RUN)] = code.to_bits() as u8;
            }
        }
    }
}
