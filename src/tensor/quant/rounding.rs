//! Rounds rows under a full quadratic cost, feeding each error into the columns still to come.
//!
//! This is GPTQ (Frantar et al., 2022) in the form of Chee et al. (2023), with one difference: a
//! run's scale is not fixed beforehand. When the run is reached, many scales that the format can
//! hold are each tried with the feedback, and the best is kept. Sixteen rows go at once, one in
//! each SIMD lane.

use std::ops::Range;

use fearless_simd::{Simd, dispatch, f32x16, prelude::*};
use half::f16;
use rayon::prelude::*;

use super::fitted::{Fitted, Scheme, to_half};
use super::iq4::LEVELS;
use super::search::{Best, INDICES, LANES, Levels, Line, MAX_RUN, look_up, ratio, round};
use crate::parallel::spans;
use crate::tensor::Dtype;
use crate::tensor::product::{Packed, Precision, View};
use crate::tensor::simd::level;
use crate::tensor::symmetric::Lower;

/// Columns are taken in spans of the largest block.
const SPAN: usize = 256;
/// This many scales are tried side by side, which hides each one's chain of dependent steps.
const AT_ONCE: usize = 8;
const TASK_ROWS: usize = 2 * LANES;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Effort {
    #[default]
    Normal,
    High,
}

struct Span {
    places: Range<usize>,
    /// Row `i` holds what the error at each earlier place of the span adds to place `i`.
    within: Vec<f32>,
    /// The same, from the places before the span.
    from_earlier: Option<Packed>,
}

/// A cost on the errors in a row, laid out for rounding.
pub struct Feedback {
    /// The column at each place, in the order of rounding. Blocks and runs stay together.
    order: Vec<usize>,
    /// What a squared rounding error costs at each place, once later columns have made up for it.
    pivots: Vec<f32>,
    spans: Vec<Span>,
}

/// The costliest columns go first, since they have the most others left to make up for them.
fn order_of(diagonal: &[f32]) -> Vec<usize> {
    let mut groups: Vec<Range<usize>> = std::iter::once(0..diagonal.len()).collect();
    for size in [SPAN, 32, 16, 1] {
        let split = |whole: &Range<usize>| {
            let mut parts: Vec<_> =
                spans(whole.len(), size).map(|part| whole.start + part.start..whole.start + part.end).collect();
            let cost = |part: &Range<usize>| diagonal[part.clone()].iter().sum::<f32>() / part.len() as f32;
            // A short span stays last, so that spans start at the same places as columns.
            parts.sort_by(|a, b| b.len().cmp(&a.len()).then(cost(b).total_cmp(&cost(a))));
            parts
        };
        groups = groups.iter().flat_map(split).collect();
    }
    groups.into_iter().map(|column| column.start).collect()
}

impl Feedback {
    /// For the cost `e C eᵀ`, where `cost` gives the entries of `C`. `None` unless it is positive definite.
    pub fn new(size: usize, cost: impl Fn(usize, usize) -> f32 + Sync) -> Option<Self> {
        let order = order_of(&(0..size).map(|column| cost(column, column)).collect::<Vec<_>>());
        // Each term of the factored cost holds one index and those after it, so the order is reversed.
        let back = |place: usize| size - 1 - place;
        let factor = Lower::from_fn(size, |a, b| cost(order[back(a)], order[back(b)])).cholesky()?;
        let roots: Vec<_> = factor.diagonal().into_iter().rev().collect();
        let share = |from: usize, to: usize| factor.values[back(from) * size + back(to)] / roots[to];
        let span = |places: Range<usize>| {
            let earlier: Vec<_> =
                (0..places.start).flat_map(|from| places.clone().map(move |to| share(from, to))).collect();
            let row = |to| places.clone().map(move |from| if from < to { share(from, to) } else { 0.0 });
            Span {
                within: places.clone().flat_map(row).collect(),
                from_earlier: (places.start > 0)
                    .then(|| Packed::new(View::new(&earlier, places.len()), Precision::Fast)),
                places,
            }
        };
        let spans = spans(size, SPAN).collect::<Vec<_>>().into_par_iter().map(span).collect();
        Some(Self { order, pivots: roots.iter().map(|root| root * root).collect(), spans })
    }

    /// For errors that cost these amounts each, and that nothing can make up for.
    pub fn independent(costs: &[f32]) -> Self {
        let span = |places: Range<usize>| Span { within: vec![0.0; places.len().pow(2)], from_earlier: None, places };
        Self {
            order: (0..costs.len()).collect(),
            pivots: costs.into(),
            spans: spans(costs.len(), SPAN).map(span).collect(),
        }
    }

    /// What a squared rounding error costs in each column.
    pub fn pivots(&self) -> Vec<f32> {
        let mut by_column = vec![0.0; self.order.len()];
        self.order.iter().zip(&self.pivots).for_each(|(&column, &pivot)| by_column[column] = pivot);
        by_column
    }

    pub fn covers(dtype: Dtype) -> bool {
        dtype.scheme().is_some()
    }

    /// Encodes whole rows.
    ///
    /// # Panics
    /// Unless it [covers](Feedback::covers) the type.
    pub fn encode(&self, dtype: Dtype, effort: Effort, rows: &[f32], bytes: &mut [u8]) {
        let (scheme, width) = (dtype.scheme().expect("a type that feedback covers"), self.order.len());
        let search = Search::new(scheme, effort);
        let tasks = rows.par_chunks(TASK_ROWS * width).zip(bytes.par_chunks_mut(dtype.bytes_for(TASK_ROWS * width)));
        tasks.for_each(|(rows, bytes)| {
            let mut errors = vec![0.0; rows.len()];
            for span in &self.spans {
                let (columns, size) = (&self.order[span.places.clone()], span.places.len());
                let earlier = View::new(&errors, width).columns(0..span.places.start);
                let fed =
                    span.from_earlier.as_ref().map_or(vec![0.0; earlier.rows * size], |shares| shares.times(earlier));
                for tile in spans(earlier.rows, LANES) {
                    let mut lanes = vec![[[0.0; LANES]; 2]; size];
                    for (lane, row) in tile.clone().enumerate() {
                        for ((place, &column), fed) in lanes.iter_mut().zip(columns).zip(&fed[row * size..]) {
                            (place[0][lane], place[1][lane]) = (rows[row * width + column], *fed);
                        }
                    }
                    let task =
                        Task { search: &search, within: &span.within, pivots: &self.pivots[span.places.clone()] };
                    let rounded = dispatch!(level(), simd => task.round(simd, &lanes));
                    for (lane, row) in tile.enumerate() {
                        let errors = &mut errors[row * width..][span.places.clone()];
                        errors.iter_mut().zip(&rounded.errors).for_each(|(error, lanes)| *error = lanes[lane]);
                        rounded.pack(scheme, columns, lane, &mut bytes[dtype.bytes_for(row * width)..]);
                    }
                }
            }
        });
    }
}

/// The lines to try for a run, around the one that just spans its values.
struct Search {
    scheme: &'static Scheme,
    /// A factor on the scale, and a shift in steps. Where there is no offset, a shift flips the sign.
    trials: Vec<(f32, f32)>,
    /// Factors on the block's scale and minimum.
    block_trials: &'static [(f32, f32)],
}

impl Search {
    fn new(scheme: &'static Scheme, effort: Effort) -> Self {
        let is_high = effort == Effort::High;
        // Scales are counted by how many more levels than there are would span the values.
        let stretches = |levels: f32, [first, last]: [f32; 2], count: usize| {
            (0..count).map(move |at| levels / (levels + first + (last - first) * at as f32 / (count - 1) as f32))
        };
        let is_free = scheme.multiples.is_none();
        let times = if is_high && is_free { 3 } else { 1 };
        let trials = match scheme.levels {
            Levels::Offset { top } => {
                let (range, scales, shifts) = match top as u8 {
                    3 => ([-0.3, 1.1], 6, 4),
                    15 => ([-0.8, 1.6], 8 * times, 6),
                    _ if is_free => ([-1.2, 1.6], 8 * times, 6),
                    _ => ([-1.6, 1.6], 6, 4),
                };
                let shift = move |at: usize| (at as f32 + 0.5) / shifts as f32 * 1.2 - 0.6;
                stretches(top, range, scales)
                    .flat_map(|stretch| (0..shifts).map(move |at| (stretch, shift(at))))
                    .collect()
            }
            levels => {
                let (half, range) = match levels {
                    Levels::Centred { half } if half < 8.0 => (half, [-0.4, 1.1]),
                    Levels::Centred { half } => (half, [-0.14 * half.min(20.0), 1.1]),
                    _ => (8.0, [-1.0, 1.2]),
                };
                let count = if is_free { 16 * times } else { 12 };
                stretches(half, range, count).flat_map(|stretch| [(stretch, 0.0), (stretch, 1.0)]).collect()
            }
        };
        let block_trials: &[_] = match is_high && !is_free {
            true => &[(1.0, 1.0), (0.985, 1.012), (1.012, 0.98), (0.97, 0.965), (1.025, 1.03), (0.955, 0.992)],
            false => &[(1.0, 1.0)],
        };
        Self { scheme, trials, block_trials }
    }
}

type Lanes = [f32; LANES];

/// One span of sixteen rows.
#[derive(Clone)]
struct Rounded {
    /// For each place: the weight less its rounded value, and its code.
    errors: Vec<Lanes>,
    codes: Vec<Lanes>,
    /// For each run: the block's scale and offset, then the run's multiples of them.
    lines: Vec<[Lanes; 4]>,
    cost: Lanes,
}

impl Rounded {
    fn keep_better_lanes(&mut self, other: &Self) {
        for lane in (0..LANES).filter(|&lane| other.cost[lane] < self.cost[lane]).collect::<Vec<_>>() {
            let own = self.errors.iter_mut().chain(&mut self.codes).chain(self.lines.iter_mut().flatten());
            let others = other.errors.iter().chain(&other.codes).chain(other.lines.iter().flatten());
            own.zip(others).for_each(|(own, other)| own[lane] = other[lane]);
            self.cost[lane] = other.cost[lane];
        }
    }

    fn pack(&self, scheme: &Scheme, columns: &[usize], lane: usize, row: &mut [u8]) {
        let (mut codes, mut lines) = ([0; SPAN], [[0.0; 4]; SPAN / 16]);
        columns.iter().zip(&self.codes).for_each(|(column, code)| codes[column % SPAN] = code[lane] as u8);
        for (run, line) in columns.chunks(scheme.run).zip(&self.lines) {
            lines[run[0] % SPAN / scheme.run] = line.map(|lanes| lanes[lane]);
        }
        let (dtype, size) = (scheme.dtype, scheme.dtype.block_elements());
        let blocks = row[dtype.bytes_for(columns[0] / SPAN * SPAN)..].chunks_exact_mut(dtype.block_bytes());
        for ((bytes, codes), lines) in
            blocks.zip(codes[..columns.len()].chunks(size)).zip(lines.chunks(size / scheme.run))
        {
            let whole =
                |part: usize| std::array::from_fn::<_, 16, _>(|run| lines.get(run).map_or(0, |line| line[part] as i8));
            // A value that is not finite must reach the scale, where verification finds it.
            let scale = if self.cost[lane].is_finite() { f16::from_f32_const(lines[0][0]) } else { f16::NAN };
            let minimum = f16::from_f32_const(0.0 - lines[0][1]);
            bytes.fill(0);
            (scheme.pack)(&Fitted { scale, minimum, scales: &whole(2), minimums: &whole(3), codes }, bytes);
        }
    }
}

struct Task<'a> {
    search: &'a Search,
    within: &'a [f32],
    pivots: &'a [f32],
}

impl Task<'_> {
    #[inline(always)]
    fn shares(&self, to: usize, from: Range<usize>) -> &[f32] {
        &self.within[to * self.pivots.len()..][from]
    }

    /// The values that these places would best take if they were not rounded, given the earlier errors.
    #[inline(always)]
    fn aim<S: Simd>(
        &self,
        simd: S,
        lanes: &[[Lanes; 2]],
        places: Range<usize>,
        errors: &mut [f32x16<S>],
        aims: &mut [f32x16<S>],
    ) {
        for (place, aim) in places.zip(aims) {
            let mut sums = [f32x16::splat(simd, 0.0); 8];
            let (shares, rest) = self.shares(place, 0..place).as_chunks::<8>();
            for (shares, errors) in shares.iter().zip(errors.as_chunks::<8>().0) {
                for at in 0..8 {
                    sums[at] = errors[at].mul_add(shares[at], sums[at]);
                }
            }
            let mut fed = f32x16::from_slice(simd, &lanes[place][1]);
            for (&share, error) in rest.iter().zip(&errors[8 * shares.len()..]) {
                fed = error.mul_add(share, fed);
            }
            for sum in sums {
                fed += sum;
            }
            (*aim, errors[place]) = (f32x16::from_slice(simd, &lanes[place][0]) + fed, -fed);
        }
    }

    /// The two lines that just span the values. With an offset they are the same; without, one for each sign.
    #[inline(always)]
    fn spanning<S: Simd>(&self, simd: S, aims: &[f32x16<S>]) -> [Line<S>; 2] {
        let zero = f32x16::splat(simd, 0.0);
        let (mut least, mut most) = (zero, zero);
        for &aim in aims {
            (least, most) = (least.min(aim), most.max(aim));
        }
        let (low, high) = match self.search.scheme.levels {
            Levels::Offset { top } => return [Line { scale: (most - least) / top, offset: least }; 2],
            Levels::Centred { half } => (-half, half - 1.0),
            Levels::Table => (LEVELS[0], LEVELS[15]),
        };
        let (rising, falling) = ((least / low).max(most / high), (most / low).min(least / high));
        let rises = rising.simd_lt(-falling);
        [
            Line { scale: rises.select(rising, falling), offset: zero },
            Line { scale: rises.select(falling, rising), offset: zero },
        ]
    }

    /// The nearest line that the format can hold, as the block's line and the run's multiples of it.
    #[inline(always)]
    fn snap<S: Simd>(
        &self,
        simd: S,
        spanning: &[Line<S>; 2],
        block: Line<S>,
        (stretch, shift): (f32, f32),
    ) -> [Line<S>; 2] {
        let (scheme, one) = (self.search.scheme, f32x16::splat(simd, 1.0));
        let (line, middle) = match scheme.levels {
            Levels::Offset { top } => (spanning[0], Some(top / 2.0)),
            _ => (spanning[usize::from(shift > 0.0)], None),
        };
        let (scale, multiple) = match scheme.multiples {
            Some([low, high]) => (block.scale, round(ratio(line.scale * stretch, block.scale)).max(low).min(high)),
            None => (to_half(simd, line.scale * stretch), one),
        };
        let step = scale * multiple;
        let offset = match middle {
            Some(middle) => line.offset + (line.scale - step) * middle + step * shift,
            None => line.offset,
        };
        let (offset, minimum) = match scheme.multiples {
            Some([_, high]) => (block.offset, round(ratio(offset, block.offset)).max(0.0).min(high)),
            None => (to_half(simd, offset), one),
        };
        [Line { scale, offset }, Line { scale: multiple, offset: minimum }]
    }

    /// Rounds a run along each line. Gives each line's cost, and for each place the aim less its
    /// rounded value. `seen` is told each place's level along the first line.
    #[inline(always)]
    fn try_lines<S: Simd, const N: usize>(
        &self,
        simd: S,
        (start, aims): (usize, &[f32x16<S>]),
        lines: &[Line<S>; N],
        misses: &mut [[f32x16<S>; N]; MAX_RUN],
        mut seen: impl FnMut(usize, f32x16<S>),
    ) -> [f32x16<S>; N] {
        let zero = f32x16::splat(simd, 0.0);
        let (mut costs, mut inverses) = ([zero; N], [zero; N]);
        for at in 0..N {
            inverses[at] = ratio(zero + 1.0, lines[at].scale);
        }
        for (index, &aim) in aims.iter().enumerate() {
            let mut targets = [aim; N];
            for (&share, misses) in self.shares(start + index, start..start + index).iter().zip(&*misses) {
                for at in 0..N {
                    targets[at] = misses[at].mul_add(share, targets[at]);
                }
            }
            let (pivot, mut levels) = (self.pivots[start + index], [zero; N]);
            for at in 0..N {
                levels[at] = (targets[at] - lines[at].offset) * inverses[at];
            }
            macro_rules! settle {
                (|$position:ident| $level:expr) => {
                    for level in &mut levels {
                        let $position = *level;
                        *level = $level;
                    }
                };
            }
            match self.search.scheme.levels {
                Levels::Centred { half } => settle!(|position| round(position.max(-half).min(half - 1.0))),
                Levels::Offset { top } => settle!(|position| round(position.max(0.0).min(top))),
                Levels::Table => settle!(|position| look_up(simd, position, &LEVELS)),
            }
            for at in 0..N {
                let value = levels[at].mul_add(lines[at].scale, lines[at].offset);
                let error = targets[at] - value;
                (costs[at], misses[index][at]) = ((error * pivot).mul_add(error, costs[at]), aim - value);
            }
            seen(index, levels[0]);
        }
        costs
    }

    /// `lanes` holds, for each place, the weights and what earlier spans add to them.
    #[inline(always)]
    fn round<S: Simd>(&self, simd: S, lanes: &[[Lanes; 2]]) -> Rounded {
        let (scheme, zero) = (self.search.scheme, f32x16::splat(simd, 0.0));
        let mut widest = Line { scale: zero, offset: zero };
        if let Some([low, high]) = scheme.multiples {
            let (mut errors, mut aims) = ([zero; SPAN], [zero; SPAN]);
            self.aim(simd, lanes, 0..lanes.len(), &mut errors, &mut aims);
            for run in aims.chunks(scheme.run) {
                let [line, _] = self.spanning(simd, run);
                let scale = line.scale / if low < 0.0 { low } else { high };
                widest.scale = scale.abs().simd_gt(widest.scale.abs()).select(scale, widest.scale);
                widest.offset = widest.offset.min(line.offset / high);
            }
        }
        let mut best: Option<Rounded> = None;
        for &(scale, offset) in self.search.block_trials {
            let block =
                Line { scale: to_half(simd, widest.scale * scale), offset: to_half(simd, widest.offset * offset) };
            let rounded = self.round_runs(simd, lanes, block);
            match &mut best {
                Some(best) => best.keep_better_lanes(&rounded),
                None => best = Some(rounded),
            }
        }
        best.expect("there is a trial")
    }

    #[inline(always)]
    fn round_runs<S: Simd>(&self, simd: S, lanes: &[[Lanes; 2]], block: Line<S>) -> Rounded {
        let (scheme, zero) = (self.search.scheme, f32x16::splat(simd, 0.0));
        let (mut errors, mut aims, mut cost) = ([zero; SPAN], [zero; MAX_RUN], zero);
        let (mut codes, mut lines) = (vec![[0.0; LANES]; lanes.len()], Vec::with_capacity(SPAN / 16));
        let (mut misses, flat) = ([[zero; AT_ONCE]; MAX_RUN], Line { scale: zero, offset: zero });
        for run in spans(lanes.len(), scheme.run) {
            self.aim(simd, lanes, run.clone(), &mut errors, &mut aims);
            let aims = &aims[..scheme.run];
            let (spanning, mut best) = (self.spanning(simd, aims), [Best::new(simd), Best::new(simd)]);
            for trials in self.search.trials.chunks(AT_ONCE) {
                let (mut parts, mut tried) = ([[flat; 2]; AT_ONCE], [flat; AT_ONCE]);
                for (at, &trial) in trials.iter().enumerate() {
                    parts[at] = self.snap(simd, &spanning, block, trial);
                    tried[at] = parts[at][0].times(parts[at][1]);
                }
                let costs = self.try_lines(simd, (run.start, aims), &tried, &mut misses, |_, _| {});
                for at in 0..trials.len() {
                    best[0].offer(parts[at][0], costs[at]);
                    best[1].offer(parts[at][1], costs[at]);
                }
            }
            let ([whole, multiples], mut misses, mut levels) =
                ([best[0].line, best[1].line], [[zero]; MAX_RUN], [zero; MAX_RUN]);
            let chosen = [whole.times(multiples)];
            cost +=
                self.try_lines(simd, (run.start, aims), &chosen, &mut misses, |index, level| levels[index] = level)[0];
            for (index, place) in run.enumerate() {
                errors[place] += misses[index][0];
                codes[place] = match scheme.levels {
                    Levels::Centred { half } => levels[index] + half,
                    Levels::Offset { .. } => levels[index],
                    Levels::Table => look_up(simd, levels[index], &INDICES),
                }
                .into();
            }
            lines.push([whole.scale.into(), whole.offset.into(), multiples.scale.into(), multiples.offset.into()]);
        }
        Rounded {
            errors: errors[..lanes.len()].iter().map(|&error| error.into()).collect(),
            codes,
            lines,
            cost: cost.into(),
        }
    }
}
