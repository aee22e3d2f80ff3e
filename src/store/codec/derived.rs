//! Codes a block as a formula over other blocks, and whatever the formula gets wrong.
//!
//! Invariant: this arithmetic is part of the format (`docs/format.md`). It shares nothing with the
//! merge methods, so a change to one of those can cost space but never make stored data unreadable.

use std::borrow::Cow;
use std::ops::Range;

use super::float::{Float, load};
use super::{DERIVED, Effort, bits, decode_plane, encode_plane, residual, section, take_section};
use crate::format::{Choice, Formula};
use crate::parallel::spans;
use crate::tensor::simd::vectorized;

/// Every subset of the terms is tried at every element, so they must be few.
const MAX_CHOSEN_TERMS: usize = 4;
const STRIP: usize = 1024;

const HAS_ORIGIN: u8 = 1;
const HAS_CHOICE: u8 = 2;
const HAS_SHARES: u8 = 4;

pub struct Base<'a> {
    pub bytes: &'a [u8],
    pub stored: Float,
    /// What its values are rounded to before the formula sees them.
    pub rounded: Float,
}

pub struct Predictor<'a> {
    float: Float,
    formula: &'a Formula,
    bases: Vec<Base<'a>>,
    elements: usize,
}

/// One strip of the origin and of each weighted term.
struct Terms {
    origin: [f32; STRIP],
    terms: Vec<[f32; STRIP]>,
}

impl<'a> Predictor<'a> {
    /// `None` unless the bases suit the formula and a block of `size` bytes.
    pub fn new(float: Float, formula: &'a Formula, bases: Vec<Base<'a>>, size: usize) -> Option<Self> {
        let (elements, terms) = (size / float.width(), formula.factors.len());
        let fits = size.is_multiple_of(float.width())
            && bases.len() == terms + usize::from(formula.has_origin)
            && (formula.choice.is_none() || (1..=MAX_CHOSEN_TERMS).contains(&terms))
            && bases.iter().all(|base| base.bytes.len() == elements * base.stored.width());
        fits.then_some(Self { float, formula, bases, elements })
    }

    fn for_strips(&self, mut visit: impl FnMut(Range<usize>, &Terms)) {
        let mut strip = Terms { origin: [0.0; STRIP], terms: vec![[0.0; STRIP]; self.formula.factors.len()] };
        let mut rounded = [0; 4 * STRIP];
        for span in spans(self.elements, STRIP) {
            let targets = self.formula.has_origin.then_some(&mut strip.origin).into_iter().chain(&mut strip.terms);
            for (values, base) in targets.zip(&self.bases) {
                let values = &mut values[..span.len()];
                base.stored.decode(&base.bytes[span.start * base.stored.width()..], values);
                if base.rounded != base.stored {
                    base.rounded.encode(values, &mut rounded);
                    base.rounded.decode(&rounded, values);
                }
            }
            vectorized!(for (term, factor) in strip.terms.iter_mut().zip(&self.formula.factors) {
                term.iter_mut().zip(&strip.origin).for_each(|(value, origin)| *value = (*value - origin) * factor);
            });
            visit(span, &strip);
        }
    }

    /// Bit `i` of an element's choice says whether term `i` counts there.
    fn evaluate(&self, strip: &Terms, choices: &[u8], bytes: &mut [u8]) {
        #[inline(always)]
        fn add_chosen(sums: &mut [f32], choices: &[u8], term: usize, values: impl Iterator<Item = f32>) {
            for ((sum, choice), value) in sums.iter_mut().zip(choices).zip(values) {
                *sum = if choice & 1 << term == 0 { *sum } else { *sum + value };
            }
        }
        let (mut sums, has_origin) = ([-0.0; STRIP], self.formula.has_origin);
        vectorized! {
            if let Some(Choice { shares, scale }) = &self.formula.choice {
                for (index, term) in strip.terms.iter().enumerate() {
                    add_chosen(&mut sums, choices, index, term.iter().copied());
                }
                if let Some(shares) = shares {
                    let mut totals = [0.0; STRIP];
                    for (index, &share) in shares.iter().enumerate() {
                        add_chosen(&mut totals, choices, index, (0..STRIP).map(|_| share));
                    }
                    sums.iter_mut().zip(&totals).for_each(|(sum, &total)| *sum /= if total == 0.0 { 1.0 } else { total });
                }
                sums.iter_mut().for_each(|sum| *sum *= scale);
            } else {
                for term in &strip.terms {
                    sums.iter_mut().zip(term).for_each(|(sum, value)| *sum += value);
                }
            }
            for (sum, &origin) in sums.iter_mut().zip(&strip.origin) {
                let value = if !has_origin { *sum } else if *sum == 0.0 { origin } else { *sum + origin };
                // Processors disagree on the bits of a NaN.
                *sum = if value.is_nan() { 0.0 } else { value };
            }
        }
        self.float.encode(&sums[..bytes.len() / self.float.width()], bytes);
    }

    fn bytes_of(&self, span: &Range<usize>) -> Range<usize> {
        span.start * self.float.width()..span.end * self.float.width()
    }

    /// `choices` is empty for a formula that has none.
    fn predict(&self, choices: &[u8]) -> Cow<'a, [u8]> {
        if let [only] = &self.bases[..]
            && self.formula.has_origin
            && [only.stored, only.rounded] == [self.float; 2]
        {
            return only.bytes.into();
        }
        let mut prediction = vec![0; self.elements * self.float.width()];
        self.for_strips(|span, strip| {
            self.evaluate(strip, choices.get(span.clone()).unwrap_or_default(), &mut prediction[self.bytes_of(&span)])
        });
        prediction.into()
    }

    /// For each element, the first choice that gives its bits, or else none of the terms.
    fn choose(&self, block: &[u8]) -> Vec<u8> {
        fn note<const W: usize>(choices: &mut [u8], choice: u8, tried: &[u8], wanted: &[u8]) {
            vectorized!(for ((kept, a), b) in
                choices.iter_mut().zip(tried.as_chunks::<W>().0).zip(wanted.as_chunks::<W>().0)
            {
                // Written without a branch or a slice comparison, so that it is vectorized.
                *kept ^= (*kept ^ choice) & u8::from(load(*a) == load(*b)).wrapping_neg();
            });
        }
        let note = if self.float.width() == 2 { note::<2> } else { note::<4> };
        let (mut choices, mut tried) = (vec![0; self.elements], [0; 4 * STRIP]);
        self.for_strips(|span, strip| {
            let wanted = &block[self.bytes_of(&span)];
            for choice in (0..1 << strip.terms.len()).rev() {
                self.evaluate(strip, &[choice; STRIP], &mut tried[..wanted.len()]);
                note(&mut choices[span.clone()], choice, &tried, wanted);
            }
        });
        choices
    }

    /// Choices are packed a whole number to the byte, so that a byte coder can compress them.
    fn choice_masks(&self) -> (Vec<u8>, usize) {
        let bits = self.formula.factors.len().next_power_of_two();
        (vec![(1 << bits) - 1; self.elements], bits::stream_len(bits * self.elements))
    }

    pub fn plan(self, block: &'a [u8]) -> Plan<'a> {
        let choices = if self.formula.choice.is_some() { self.choose(block) } else { Vec::new() };
        let prediction = self.predict(&choices);
        let residual = (*prediction != *block).then(|| residual::Plan::new(self.float, block, &prediction));
        Plan { predictor: self, block, choices, prediction, residual }
    }
}

pub struct Plan<'a> {
    predictor: Predictor<'a>,
    block: &'a [u8],
    choices: Vec<u8>,
    prediction: Cow<'a, [u8]>,
    residual: Option<residual::Plan>,
}

impl Plan<'_> {
    /// What an element is expected to cost.
    pub fn bits(&self) -> f32 {
        let formula = self.predictor.formula;
        let choice = if formula.choice.is_some() { formula.factors.len() as f32 } else { 0.0 };
        choice + self.residual.as_ref().map_or(0.0, |residual| residual.bits)
    }

    pub fn encode(&self) -> Vec<u8> {
        let Predictor { float, formula, bases, .. } = &self.predictor;
        let shares = formula.choice.as_ref().and_then(|choice| choice.shares.as_ref());
        let flags =
            [(formula.has_origin, HAS_ORIGIN), (formula.choice.is_some(), HAS_CHOICE), (shares.is_some(), HAS_SHARES)];
        let mut encoded =
            vec![DERIVED, *float as u8, flags.iter().map(|&(is_set, flag)| u8::from(is_set) * flag).sum()];
        encoded.extend(bases.iter().flat_map(|base| [base.stored as u8, base.rounded as u8]));
        let scale = formula.choice.as_ref().map(|choice| &choice.scale);
        let numbers = formula.factors.iter().chain(shares.into_iter().flatten()).chain(scale);
        encoded.extend(numbers.flat_map(|number| number.to_le_bytes()));
        if formula.choice.is_some() {
            let packed = bits::gather(&self.choices, &self.predictor.choice_masks().0);
            section(&mut encoded, |encoded| encode_plane(&packed, Effort::Smallest, encoded));
        }
        self.residual.iter().for_each(|residual| residual.encode(self.block, &self.prediction, &mut encoded));
        encoded
    }
}

#[must_use]
pub fn decode(encoded: &[u8], bases: &[&[u8]], block: &mut [u8]) -> Option<()> {
    let &[float, flags @ (0 | 1 | 2 | 3 | 6 | 7), ref rest @ ..] = encoded else { return None };
    let (float, mut rest) = (Float::from_code(float)?, rest);
    let types = rest.split_off(..2 * bases.len())?.as_chunks().0;
    let base = |(&bytes, &[stored, rounded]): (_, &[u8; 2])| {
        Some(Base { bytes, stored: Float::from_code(stored)?, rounded: Float::from_code(rounded)? })
    };
    let bases: Vec<_> = bases.iter().zip(types).map(base).collect::<Option<_>>()?;

    let has = |flag| flags & flag != 0;
    let terms = bases.len().checked_sub(has(HAS_ORIGIN).into())?;
    let mut numbers = |count: usize| -> Option<Vec<f32>> {
        Some(rest.split_off(..4 * count)?.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect())
    };
    let (factors, shares) = (numbers(terms)?, if has(HAS_SHARES) { Some(numbers(terms)?) } else { None });
    let choice = if has(HAS_CHOICE) { Some(Choice { shares, scale: numbers(1)?[0] }) } else { None };
    let formula = Formula { has_origin: has(HAS_ORIGIN), factors, choice };
    let predictor = Predictor::new(float, &formula, bases, block.len())?;

    let mut choices = Vec::new();
    if has(HAS_CHOICE) {
        let (masks, len) = predictor.choice_masks();
        let mut packed = vec![0; len];
        decode_plane(take_section(&mut rest)?, &mut packed)?;
        choices = vec![0; masks.len()];
        bits::scatter(&packed, &masks, &mut choices)?;
    }
    let prediction = predictor.predict(&choices);
    if rest.is_empty() {
        block.copy_from_slice(&prediction);
        return Some(());
    }
    residual::decode(float, rest, &prediction, block)
}
