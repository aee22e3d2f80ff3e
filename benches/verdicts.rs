//! How often duels crown the wrong build, and how often they find a real gap, on simulated outcomes.
//!
//! Run with `cargo bench --bench verdicts`. Each figure is from the same code that `duel` runs.

use std::process::ExitCode;
use std::sync::Arc;

use rayon::prelude::*;
use scruple::random::Stream;
use scruple::record::*;
use scruple::verdict::duel::{self, Options, Side};
use scruple::verdict::{evidence, sequential};
use serde_json::json;

const TASKS: usize = 164;
const DUELS: u64 = 10_000;
const MOST_RERUNS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Greedy,
    /// Five samples of each task.
    Sampled,
    /// One sample against fifteen, on tasks that are all easy when the builds are level.
    Unequal,
    /// `duel --run`, which looks after each few tasks.
    Peeking,
    /// A is drawn again until it is crowned.
    Rerun,
}

struct Simulated {
    draws: Stream,
    used: u64,
    records: RecordSet,
}

fn id_of(name: &str) -> ArtifactId {
    hash_json(&name).into()
}

impl Simulated {
    fn uniform(&mut self) -> f64 {
        self.used += 1;
        (self.draws.at(self.used) >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Records a run with these chances of passing each task, and gives its rates.
    fn run(&mut self, name: &str, chances: &[f64], mode: Mode) -> Vec<f64> {
        let samples = match (mode, name) {
            (Mode::Sampled, _) => 5,
            (Mode::Unequal, "b") => 15,
            _ => 1,
        };
        let outcomes =
            chances.iter().flat_map(|&chance| vec![chance; samples]).map(|chance| self.uniform() < chance).collect();
        let tasks = Tasks { outcomes, ..Tasks::default() }.with_samples(vec![samples as u32; TASKS]);
        let rates = evidence::rates(&tasks.counts(Aspect::Pass).unwrap());
        let protocol = Protocol::new(id_of("battery"), ["simulated", "", "draw"], 0, TASKS);
        let score = Product::Score(Score { protocol, identity: Identity::Verified, measure: Measure::Tasks(tasks) });
        let subject = Input { role: Role::Subject, id: id_of(name), record: hash_json(&name).into() };
        self.records.insert(Arc::new(Record::new(Statement::new(
            Operation::Eval,
            vec![subject],
            json!(self.used),
            score,
        ))));
        rates
    }

    fn verdict(&self, has_peeked: bool) -> Verdict {
        let sides = ["a", "b"].map(|name| Side { name, id: id_of(name) });
        duel::duel(&self.records, sides, &Options { has_peeked, ..Options::default() }).unwrap().duel.verdict
    }
}

/// The verdict and the tasks that it took. Half the tasks go the same way for any build that is
/// good enough for them, and the rest are a matter of luck.
fn simulate(seed: u64, mode: Mode, rates: [f64; 2]) -> (Verdict, usize) {
    let mut world = Simulated { draws: Stream::new(seed, "duels"), used: 0, records: RecordSet::default() };
    let difficulties: Vec<_> = (0..TASKS).map(|_| (world.uniform() < 0.5).then(|| world.uniform())).collect();
    let [of_a, of_b]: [Vec<_>; 2] =
        rates.map(|rate| difficulties.iter().map(|hard| hard.map_or(rate, |hard| f64::from(hard < rate))).collect());
    let [of_a, of_b] =
        if mode == Mode::Unequal && rates[0] == rates[1] { [(); 2].map(|()| vec![0.99; TASKS]) } else { [of_a, of_b] };
    let differences = duel::differences(&world.run("a", &of_a, mode), &world.run("b", &of_b, mode));
    let (_, round) = sequential::order(id_of("battery"), TASKS);
    let mut looks = (round..TASKS).step_by(round).filter(|_| mode == Mode::Peeking);
    if let Some(tasks) = looks.find(|&tasks| sequential::settled(&differences[..tasks]).is_some()) {
        return (
            if differences[..tasks].iter().sum::<f64>() > 0.0 { Verdict::ABetter } else { Verdict::BBetter },
            tasks,
        );
    }
    let first = world.verdict(mode == Mode::Peeking);
    let mut reruns = (0..MOST_RERUNS).filter(|_| mode == Mode::Rerun && first != Verdict::ABetter);
    let has_won = reruns.any(|_| {
        world.run("a", &of_a, mode);
        world.verdict(false) == Verdict::ABetter
    });
    (if has_won { Verdict::ABetter } else { first }, TASKS)
}

fn main() -> ExitCode {
    let mut all_met = true;
    println!("mode      false crowns   power at 10, 15 and 30 points   tasks for 60% against 30%");
    for mode in [Mode::Greedy, Mode::Sampled, Mode::Unequal, Mode::Peeking, Mode::Rerun] {
        let count = if mode == Mode::Rerun { DUELS / 4 } else { DUELS };
        let [level, gaps @ ..]: [Vec<_>; 4] = [0.6, 0.5, 0.45, 0.3]
            .map(|rate| (0..count).into_par_iter().map(|seed| simulate(seed, mode, [0.6, rate])).collect());
        let share = |duels: &[(Verdict, usize)], of: &[Verdict]| {
            100.0 * duels.iter().filter(|(verdict, _)| of.contains(verdict)).count() as f64 / count as f64
        };
        let (wrong, power) = (
            share(&level, &[Verdict::ABetter, Verdict::BBetter]),
            gaps.each_ref().map(|duels| share(duels, &[Verdict::ABetter])),
        );
        let tasks = gaps[2].iter().map(|(_, tasks)| tasks).sum::<usize>() as f64 / count as f64;
        println!("{:<9} {wrong:>11.2}%   {power:>6.1?}        {tasks:.1}", format!("{mode:?}"));
        all_met &= wrong <= 5.0 && (mode != Mode::Peeking || tasks <= TASKS as f64 / 2.0);
    }
    if all_met { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
