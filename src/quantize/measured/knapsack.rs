//! The multiple-choice knapsack, solved exactly: one offer from each list, at the least total cost.
//!
//! A greedy pass gives a solution and a price for a byte. At that price every offer has a regret,
//! and the best solution's regrets cannot sum to more than the greedy one's gap. Dynamic
//! programming over the byte totals then needs to keep only the few states within that gap.

#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub bytes: u64,
    pub cost: f64,
}

#[derive(Clone, Copy)]
struct State {
    bytes: u64,
    cost: f64,
    regret: f64,
    previous: u32,
    offer: u8,
}

fn least_by(offers: &[Offer], key: impl Fn(&Offer) -> (f64, f64)) -> usize {
    let order = |a: (f64, f64), b: (f64, f64)| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1));
    (0..offers.len()).min_by(|&a, &b| order(key(&offers[a]), key(&offers[b]))).expect("each list has an offer")
}

/// Takes the steps that gain most for their bytes. Also returns the gain of the first that did not fit.
fn greedy(lists: &[Vec<Offer>], chosen: &mut [usize], mut slack: u64) -> f64 {
    let best_step = |offers: &[Offer], from: usize, most: u64| {
        let steps = offers.iter().enumerate().filter_map(|(to, offer)| {
            let more = offer.bytes.checked_sub(offers[from].bytes).filter(|more| (1..=most).contains(more))?;
            Some(((offers[from].cost - offer.cost) / more as f64, to, more))
        });
        steps.filter(|step| step.0 > 0.0).max_by(|a, b| a.0.total_cmp(&b.0))
    };
    let mut steps: Vec<_> =
        lists.iter().zip(&*chosen).map(|(offers, &from)| best_step(offers, from, u64::MAX)).collect();
    let mut price = None;
    while let Some((list, (gain, to, more))) = steps
        .iter()
        .enumerate()
        .filter_map(|(list, step)| Some((list, (*step)?)))
        .max_by(|a, b| a.1.0.total_cmp(&b.1.0))
    {
        match slack.checked_sub(more) {
            Some(left) => (slack, chosen[list]) = (left, to),
            None => _ = price.get_or_insert(gain),
        }
        steps[list] = best_step(&lists[list], chosen[list], price.map_or(u64::MAX, |_| slack));
    }
    price.unwrap_or(0.0)
}

/// The place of the chosen offer in each list. If nothing fits the budget, the smallest ones.
pub fn solve(lists: &[Vec<Offer>], budget: u64) -> Vec<usize> {
    let mut chosen: Vec<_> =
        lists.iter().map(|offers| least_by(offers, |offer| (offer.bytes as f64, offer.cost))).collect();
    let taken = |chosen: &[usize]| lists.iter().zip(chosen).map(|(offers, &at)| offers[at]).collect::<Vec<_>>();
    let Some(slack) = budget.checked_sub(taken(&chosen).iter().map(|offer| offer.bytes).sum()) else { return chosen };
    let price = greedy(lists, &mut chosen, slack);
    let priced = |offer: &Offer| offer.cost + price * offer.bytes as f64;
    let floors: Vec<_> = lists.iter().map(|offers| offers.iter().map(priced).fold(f64::INFINITY, f64::min)).collect();
    let known: f64 = taken(&chosen).iter().map(|offer| offer.cost).sum();
    let gap = known - (floors.iter().sum::<f64>() - price * budget as f64);

    let mut layers = vec![vec![State { bytes: 0, cost: 0.0, regret: 0.0, previous: 0, offer: 0 }]];
    for (offers, floor) in lists.iter().zip(floors) {
        let mut next = Vec::new();
        for (offer, place) in offers.iter().zip(0..).filter(|(offer, _)| priced(offer) - floor <= gap) {
            next.extend(layers[layers.len() - 1].iter().zip(0..).map(|(state, previous)| State {
                bytes: state.bytes + offer.bytes,
                cost: state.cost + offer.cost,
                regret: state.regret + priced(offer) - floor,
                previous,
                offer: place,
            }));
        }
        next.retain(|state| state.regret <= gap && state.bytes <= budget);
        next.sort_by(|a, b| a.bytes.cmp(&b.bytes).then(a.cost.total_cmp(&b.cost)));
        let mut least = f64::INFINITY;
        next.retain(|state| {
            state.cost < least && {
                least = state.cost;
                true
            }
        });
        layers.push(next);
    }
    let mut state = layers[lists.len()].last().copied().filter(|best| best.cost < known);
    for list in (0..lists.len()).rev() {
        let Some(State { previous, offer, .. }) = state else { break };
        (chosen[list], state) = (offer.into(), Some(layers[list][previous as usize]));
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Stream;

    #[test]
    fn it_equals_exhaustive_search() {
        let mut stream = Stream::new(3, "knapsacks");
        for _ in 0..300 {
            let mut offer = |_| Offer { bytes: 1 + stream.below(40) as u64, cost: stream.below(1000) as f64 };
            let lists: Vec<Vec<_>> = (0..5).map(|_| (0..4).map(&mut offer).collect()).collect();
            let totals = |chosen: &[usize]| {
                lists
                    .iter()
                    .zip(chosen)
                    .fold((0, 0.0), |(bytes, cost), (offers, &at)| (bytes + offers[at].bytes, cost + offers[at].cost))
            };
            let all: Vec<_> = (0..1024).map(|code| totals(&[0, 2, 4, 6, 8].map(|shift| code >> shift & 3))).collect();
            let budget = (30 + stream.below(120) as u64).max(all.iter().map(|total| total.0).min().unwrap());
            let best = all.iter().filter(|total| total.0 <= budget).map(|total| total.1).fold(f64::MAX, f64::min);
            let found = totals(&solve(&lists, budget));
            assert!(found.0 <= budget && found.1 == best, "{found:?} for {best} within {budget}");
        }
    }
}
