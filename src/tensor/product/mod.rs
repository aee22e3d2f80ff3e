//! Matrix products with a right-hand side that is packed once and used many times.
//!
//! Unlike the other kernels, these use fused and 16-bit instructions, so their last bits depend on
//! the processor. They never depend on the number of threads.

mod tile;

use std::ops::Range;

use rayon::prelude::*;

use super::math::ROUNDER;
use super::reduce;
use super::simd::vectorized;
use crate::parallel::spans;
use tile::{PANEL, TILE_ROWS, Word, multiply};

/// A panel of this many lines stays in the second-level cache.
const DEPTH_WORDS: usize = 1024;
const TASK_ROWS: usize = 43 * TILE_ROWS;
/// No entry of a vector this long passes 16 bits, and no product of two such vectors passes 32.
const LENGTH: f32 = 32_700.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Exact,
    /// Rounds both sides to 16 bits where the processor multiplies those twice as fast.
    Fast,
}

/// A part of a row-major matrix, perhaps transposed.
#[derive(Clone, Copy)]
pub struct View<'a> {
    values: &'a [f32],
    pub rows: usize,
    pub columns: usize,
    stride: usize,
    is_transposed: bool,
}

impl<'a> View<'a> {
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, rows: values.len() / columns, columns, stride: columns, is_transposed: false }
    }

    #[must_use]
    pub fn t(self) -> Self {
        Self { rows: self.columns, columns: self.rows, is_transposed: !self.is_transposed, ..self }
    }

    #[must_use]
    pub fn rows(self, rows: Range<usize>) -> Self {
        let start = rows.start * if self.is_transposed { 1 } else { self.stride };
        Self { values: self.values.get(start..).unwrap_or_default(), rows: rows.len(), ..self }
    }

    #[must_use]
    pub fn columns(self, columns: Range<usize>) -> Self {
        self.t().rows(columns).t()
    }

    /// The Euclidean length of each row. Squares that underflow are allowed for.
    fn lengths(self) -> Vec<f32> {
        let mut squares = vec![self.columns as f32 * f32::MIN_POSITIVE; self.rows];
        vectorized!(if self.is_transposed {
            for line in self.values.chunks(self.stride).take(self.columns) {
                squares.iter_mut().zip(line).for_each(|(sum, value)| *sum += value * value);
            }
        } else {
            for (sum, line) in squares.iter_mut().zip(self.values.chunks(self.stride)) {
                *sum += reduce::energy(&line[..self.columns]) as f32;
            }
        });
        squares.into_iter().map(f32::sqrt).collect()
    }

    /// Puts word `w` of row `r` at `r * steps[0] + w * steps[1]`. Returns what 1 stands for in each row.
    fn write_words(self, word: Word, words: &mut [f32], steps: [usize; 2]) -> Vec<f32> {
        if word == Word::IntegerPair {
            let units: Vec<_> = self.lengths().into_iter().map(|length| length / LENGTH).collect();
            let factors: Vec<_> = units.iter().map(|unit| unit.recip()).collect();
            self.write_narrowed(2, words, steps, &factors, |value| (value + ROUNDER).to_bits() << 16);
            return units;
        }
        let ones = vec![1.0; self.rows];
        self.write_narrowed(word.values(), words, steps, &ones, |value| value.to_bits().saturating_add(0x8000));
        ones
    }

    /// Values that share a word are multiplied by their row's factor, and `narrow` puts them in its upper half.
    fn write_narrowed(
        self,
        per_word: usize,
        words: &mut [f32],
        [row_step, word_step]: [usize; 2],
        factors: &[f32],
        narrow: impl Fn(f32) -> u32,
    ) {
        let pair = |low: f32, high: f32, factor: f32| {
            f32::from_bits(narrow(low * factor) >> 16 | narrow(high * factor) & 0xffff_0000)
        };
        const RUN: usize = 64;
        let (lines, length) = if self.is_transposed { (self.columns, self.rows) } else { (self.rows, self.columns) };
        let line = |at: usize, part: Range<usize>| &self.values[at * self.stride..][part];
        let (mut buffer, zeros) = ([0.0; RUN], [0.0; RUN]);
        vectorized! {
            // Short runs keep both sides of a transposition in the nearest cache.
            for part in spans(length, if self.is_transposed { RUN } else { RUN * per_word }) {
                for at in (0..lines).step_by(if self.is_transposed { per_word } else { 1 }) {
                    let first = line(at, part.clone());
                    let run = if per_word == 1 {
                        first
                    } else if self.is_transposed {
                        let second = if at + 1 < lines { line(at + 1, part.clone()) } else { &zeros[..] };
                        let pairs = first.iter().zip(second).zip(&factors[part.clone()]);
                        for (word, ((&low, &high), &factor)) in buffer.iter_mut().zip(pairs) {
                            *word = pair(low, high, factor);
                        }
                        &buffer[..first.len()]
                    } else {
                        let ((pairs, odd), factor) = (first.as_chunks::<2>(), factors[at]);
                        for (word, &[low, high]) in buffer.iter_mut().zip(pairs) {
                            *word = pair(low, high, factor);
                        }
                        odd.iter().for_each(|&low| buffer[pairs.len()] = pair(low, 0.0, factor));
                        &buffer[..first.len().div_ceil(2)]
                    };
                    let (start, step) = match self.is_transposed {
                        true => (part.start * row_step + at / per_word * word_step, row_step),
                        false => (at * row_step + part.start / per_word * word_step, word_step),
                    };
                    if step == 1 {
                        words[start..][..run.len()].copy_from_slice(run);
                    } else {
                        for (index, &word) in run.iter().enumerate() {
                            words[start + index * step] = word;
                        }
                    }
                }
            }
        }
    }
}

/// The right-hand side of a product.
pub struct Packed {
    /// From `start` on: panels, each with a line of [`PANEL`] words for every word of depth.
    words: Vec<f32>,
    start: usize,
    word: Word,
    /// For each panel and each stretch of its depth, what 1 stands for in each column.
    units: Vec<Vec<Vec<f32>>>,
    pub rows: usize,
    pub columns: usize,
}

impl Packed {
    pub fn new(matrix: View, precision: Precision) -> Self {
        let View { rows, columns, .. } = matrix;
        let word = Word::of(precision);
        let panel_words = rows.div_ceil(word.values()) * PANEL;
        let mut words = vec![0.0; columns.div_ceil(PANEL) * panel_words + 16];
        let start = words.as_ptr().align_offset(64).min(16);
        let of_panel = |(panel, words): (usize, &mut [f32])| {
            let panel = matrix.columns(panel * PANEL..columns.min((panel + 1) * PANEL));
            let stretches = spans(rows, DEPTH_WORDS * word.values()).zip(words.chunks_mut(DEPTH_WORDS * PANEL));
            stretches.map(|(stretch, words)| panel.rows(stretch).t().write_words(word, words, [1, PANEL])).collect()
        };
        let units = words[start..].par_chunks_exact_mut(panel_words.max(PANEL)).enumerate().map(of_panel).collect();
        Self { words, start, word, units, rows, columns }
    }

    /// `left` times this.
    pub fn times(&self, left: View) -> Vec<f32> {
        let mut product = vec![0.0; left.rows * self.columns];
        self.add(left, 1.0, &mut product, self.columns);
        product
    }

    /// Adds `factor * left * self` to a matrix whose rows start `stride` apart.
    pub fn add(&self, left: View, factor: f32, sum: &mut [f32], stride: usize) {
        self.add_within(left, factor, sum, stride, false);
    }

    /// Like [`Packed::add`], but what lies above the diagonal may or may not be added.
    pub fn add_lower(&self, left: View, factor: f32, sum: &mut [f32], stride: usize) {
        self.add_within(left, factor, sum, stride, true);
    }

    fn add_within(&self, left: View, factor: f32, sum: &mut [f32], stride: usize, is_lower: bool) {
        assert_eq!(left.columns, self.rows, "the sides of a product must fit");
        let per_word = self.word.values();
        let depth = self.rows.div_ceil(per_word);
        let tasks = sum.par_chunks_mut(TASK_ROWS * stride).take(left.rows.div_ceil(TASK_ROWS));
        tasks.enumerate().with_max_len(1).for_each(|(task, sum)| {
            let rows = task * TASK_ROWS..left.rows.min((task + 1) * TASK_ROWS);
            // The padding keeps rows from competing for one cache set.
            let step = depth.min(DEPTH_WORDS) + 16;
            let mut words = vec![0.0; rows.len().next_multiple_of(TILE_ROWS) * step];
            let mut tile = [[0.0; PANEL]; TILE_ROWS];
            for (stretch, part) in spans(depth, DEPTH_WORDS).enumerate() {
                let values = part.start * per_word..self.rows.min(part.end * per_word);
                let row_units = left.rows(rows.clone()).columns(values).write_words(self.word, &mut words, [step, 1]);
                for (columns, units) in spans(self.columns, PANEL).zip(&self.units) {
                    let panel = &self.words[self.start + columns.start * depth..];
                    let lines = &panel.as_chunks().0[part.clone()];
                    for block in spans(rows.len(), TILE_ROWS) {
                        if is_lower && columns.start >= rows.start + block.end {
                            continue;
                        }
                        let left = std::array::from_fn(|row| &words[(block.start + row) * step..][..part.len()]);
                        multiply(self.word, left, lines, &mut tile);
                        vectorized!(for (row, products) in block.zip(&tile) {
                            let (factor, products) = (factor * row_units[row], products.iter().zip(&units[stretch]));
                            for (sum, (product, unit)) in sum[row * stride..][columns.clone()].iter_mut().zip(products)
                            {
                                *sum += factor * (product * unit);
                            }
                        });
                    }
                }
            }
        });
    }
}

/// About how many multiply-adds all threads do in a second, by a short trial.
pub fn rate(precision: Precision) -> f64 {
    const SIZE: usize = 2 * TASK_ROWS;
    let (values, threads) = (vec![1.0; SIZE * SIZE], rayon::current_num_threads());
    let (matrix, start) = (View::new(&values, SIZE), std::time::Instant::now());
    let packed = Packed::new(matrix, precision);
    (0..32 * threads).into_par_iter().for_each(|_| _ = std::hint::black_box(packed.times(matrix)));
    (32 * threads * SIZE.pow(3)) as f64 / start.elapsed().as_secs_f64()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn products_equal_the_definition_in_every_layout() {
        let entry = |row: usize, column: usize| ((row * 7 + column * 13) % 11) as f32 - 5.0;
        let stored = |rows: usize, columns: usize, is_transposed: bool| -> Vec<f32> {
            let at =
                |at: usize| if is_transposed { entry(at % rows, at / rows) } else { entry(at / columns, at % columns) };
            (0..rows * columns).map(at).collect()
        };
        for (rows, depth, columns) in [(1, 1, 1), (7, 131, 65), (270, 3, 9), (2, 2301, 3)] {
            let expected: Vec<f32> = (0..rows * columns)
                .map(|at| (0..depth).map(|k| entry(at / columns, k) * entry(k, at % columns)).sum())
                .collect();
            for layout in 0..8 {
                let (left, right) = (stored(rows, depth, layout & 1 > 0), stored(depth, columns, layout & 2 > 0));
                let left = if layout & 1 > 0 { View::new(&left, rows).t() } else { View::new(&left, depth) };
                let right = if layout & 2 > 0 { View::new(&right, depth).t() } else { View::new(&right, columns) };
                let precision = if layout & 4 > 0 { Precision::Fast } else { Precision::Exact };
                // Small whole numbers are exact in bf16. Scaled, each of a term's two is out by up to half a unit.
                let unit = 5.0 * (depth as f32).sqrt() / LENGTH;
                let allowed = if Word::of(precision) == Word::IntegerPair { 5.0 * unit * depth as f32 } else { 0.0 };
                let product = Packed::new(right, precision).times(left);
                assert_eq!(product.len(), expected.len());
                for (found, expected) in product.iter().zip(&expected) {
                    assert!((found - expected).abs() <= allowed, "{rows} {depth} {columns} {layout}: {found}");
                }
            }
        }
    }

    #[test]
    fn fast_products_keep_any_magnitude_and_pass_on_what_is_not_finite() {
        let square = |row: &[f32]| Packed::new(View::new(row, 1), Precision::Fast).times(View::new(row, row.len()))[0];
        for size in [1e-15, 1.0, 1e15] {
            // A lone entry comes nearest to 16 bits, and equal ones all round the same way.
            let mut lone = vec![0.0; 5000];
            lone[7] = -size;
            assert!((square(&lone) / (size * size) - 1.0).abs() < 0.01, "{size}");
            assert!((square(&[size; 5000]) / (5000.0 * size * size) - 1.0).abs() < 0.01, "{size}");
        }
        assert_eq!(square(&[0.0; 3]), 0.0);
        assert!(square(&[1.0, f32::NAN, 1.0]).is_nan());
        assert!(!square(&[1.0, f32::INFINITY, 1.0]).is_finite());
    }
}
