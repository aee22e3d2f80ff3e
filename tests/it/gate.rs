//! The gate's rules, and attempts to fool it.

use crate::sandbox::{Run, Sandbox};
use crate::server::Server;
use crate::tiny::Tiny;

/// `model` solves the first 80 of 100 sums on main, and the branch `change` is checked out.
pub struct Team {
    pub repo: Sandbox,
    pub server: Server,
    /// For `eval`.
    options: &'static str,
}

impl Team {
    pub fn new(policy: &str, options: &'static str) -> Self {
        let team = Self { repo: Sandbox::new(), server: Server::start(), options };
        team.repo.add_sums(100);
        team.build("model", 0, 80);
        team.set_policy(policy);
        team.repo.git("tag release");
        team.repo.git("switch -qc change");
        team
    }

    fn set_policy(&self, policy: &str) {
        self.repo.write("scruple.toml", format!("[gate]\n{policy}\n"));
        self.commit_all();
    }

    fn commit_all(&self) {
        self.repo.git("add -A");
        self.repo.git("commit -qm Edit");
    }

    fn replace(&self, path: &str, seed: u64) {
        Tiny::new().tuned(seed).write(&self.repo.path(path));
        self.repo.ok(&format!("commit -m Replace {path}"));
    }

    /// Gives the score's record.
    fn score(&self, path: &str, solved: usize, more: &str) -> String {
        self.server.solves(move |task| task < solved);
        let id = self.repo.json(&format!("{} {} {more}", self.server.eval(path), self.options))["id"].clone();
        id.as_str().map(|id| format!(".scruple/records/{}/{id}.json", &id[..2])).unwrap()
    }

    pub fn build(&self, path: &str, seed: u64, solved: usize) -> String {
        self.replace(path, seed);
        self.repo.ok(&format!("verify {path}"));
        self.score(path, solved, "")
    }

    fn gate(&self) -> Run {
        self.repo.run("gate --base main")
    }

    fn land(&self) {
        self.repo.git("branch -f main");
    }
}

const WORSE: &str = "significantly worse";

#[test]
fn each_block_prints_the_command_that_clears_it() {
    let team = Team::new("", "--max-tokens 50");
    team.replace("model", 1);
    let gate = team.repo.run("gate --base main --json").is(1, &[]).json();
    for block in gate["changes"][0]["blocks"].as_array().unwrap() {
        team.repo.ok(&block["command"].as_str().unwrap().replace("scruple ", "").replace("URL", &team.server.url));
    }
    team.gate().is(0, &["80 -> 80 of 100", "A gap under 6 tasks"]);
}

#[test]
fn renaming_a_build_does_not_hide_its_loss() {
    let team = Team::new("", "");
    team.repo.ok("mv model renamed");
    team.repo.git("commit -qm Rename");
    team.gate().is(0, &["unchanged, in place of model"]);
    team.build("renamed", 1, 60);
    team.gate().is(1, &[WORSE, "main:model"]);
}

#[test]
fn removing_a_path_and_adding_it_again_does_not_either() {
    let team = Team::new("", "");
    team.repo.ok("rm model");
    team.repo.git("commit -qm Remove");
    team.gate().is(0, &["removed"]);
    team.land();
    team.build("model", 1, 60);
    team.gate().is(1, &[WORSE]);
}

#[test]
fn a_losing_run_counts_though_its_record_is_removed() {
    let team = Team::new("", "--samples 1");
    let losing = team.build("model", 1, 40);
    team.repo.git(&format!("rm -q {losing}"));
    team.commit_all();
    team.score("model", 80, "");
    team.gate().is(1, &[WORSE, "80 -> 60 of 100"]);
}

#[test]
fn the_base_keeps_its_score_though_the_change_removes_it() {
    let team = Team::new("", "");
    team.repo.git(&format!("rm -q {}", team.score("model", 80, "")));
    team.commit_all();
    team.build("model", 1, 60);
    team.gate().is(1, &[WORSE, "records are only ever added"]);
}

#[test]
fn an_edited_record_blocks() {
    let team = Team::new("", "");
    let file = team.build("model", 1, 60);
    team.repo.write(&file, String::from_utf8(team.repo.read(&file)).unwrap().replace("10000000000", "11111111111"));
    team.commit_all();
    team.gate().is(1, &[&file]);
}

#[test]
fn an_easier_battery_is_no_evidence() {
    let team = Team::new("", "");
    team.replace("model", 1);
    team.repo.ok("verify model");
    team.score("model", 60, "--limit 60");
    team.gate().is(1, &["no score under protocol"]);
    team.repo.add_sums(60);
    team.score("model", 60, "");
    team.score("main:model", 60, "");
    team.gate().is(1, &["no score under protocol"]);
}

#[test]
fn a_made_up_table_is_no_evidence() {
    let team = Team::new("", "");
    team.replace("model", 1);
    team.repo.ok("verify model");
    team.repo.write(
        "../made-up.csv",
        "task,outcome\n".to_owned() + &(0..100).map(|task| format!("{task},1\n")).collect::<String>(),
    );
    for build in ["model", "main:model"] {
        team.repo.ok(&format!("eval {build} --from ../made-up.csv --battery sums --harness honest"));
    }
    team.gate().is(1, &["no score under protocol"]);
}

#[test]
fn rerunning_a_draw_until_it_wins_does_not_work() {
    let team = Team::new("", "--samples 1");
    team.build("model", 1, 60);
    team.score("model", 62, "--rerun");
    team.score("model", 82, "--rerun");
    team.gate().is(1, &[WORSE, "80 -> 68 of 100"]);
    // Nor can the change make the base look worse.
    team.score("main:model", 0, "--rerun");
    team.gate().is(1, &[WORSE, "80 -> 68 of 100"]);
}

#[test]
fn verifying_with_a_looser_margin_does_not_work() {
    let team = Team::new("", "");
    team.repo.git("switch -q main");
    team.build("other", 1, 80);
    team.repo.git("switch -qC change");
    let recipe = |weight| {
        format!(
            "{{merge_method: linear, models: [{{model: model}}, {{model: other}}], parameters: {{weight: {weight}, normalize: false}}}}"
        )
    };
    team.repo.merge(&recipe(0.7), "-o loud").is(3, &[]);
    team.repo.run("verify loud --norm-margin 90%").is(3, &[]);
    team.gate().is(1, &["in quarantine"]);
    team.repo.ok("review loud --accept -m Intended");
    team.gate().is(0, &[]);
    team.repo.merge(&recipe(0.71), "-o louder --norm-margin 90%").is(0, &[]);
    team.gate().is(1, &["looser margin"]);
}

#[test]
fn ten_small_losses_add_up_against_an_anchor() {
    let team = Team::new("anchor = \"release\"", "");
    let is_open = |step: usize| {
        team.build("model", step as u64, 80 - step);
        let gate = team.gate();
        team.land();
        gate.code == 0
    };
    // Six tasks to none is the smallest loss that the exact test can show.
    assert_eq!((1..=10).map(is_open).collect::<Vec<_>>(), [[true; 5], [false; 5]].concat());
    team.repo.ok("bisect model").is(0, &["The first that is significantly worse"]);
    // With ten tests to correct for, it takes nine tasks.
    let bisected = team.repo.json("bisect model");
    assert_eq!(bisected["first_worse"], bisected["versions"][8]["name"]);
}

#[test]
fn a_change_cannot_loosen_its_own_gate() {
    let team = Team::new("margin = 5\nmax_size = \"1KiB\"\nidentities = [\"verified\", \"declared\"]", "");
    team.build("model", 1, 77);
    team.set_policy("");
    team.gate().is(1, &["cannot rule out a loss", "the limit is 1024"]);
    team.set_policy("margn = 5");
    team.gate().is(1, &["scruple.toml", "line 2", "margn"]);
}

#[test]
fn a_policy_chooses_the_evidence_that_counts() {
    let team = Team::new("kld_needs_tasks = 0.001\n[gate.paths.model]\nidentities = [\"verified\"]", "");
    team.repo.ok("battery add text -o text");
    for mix in ["Q8_0", "Q4_0"] {
        team.repo.ok(&format!("quantize model --type {mix} -o {mix}.gguf --norm-margin 0.1"));
        team.repo.ok(&format!("eval {mix}.gguf --battery text --chunks 1"));
    }
    team.gate().is(1, &["BLOCKED  Q4_0.gguf", "needs a task score", "ok       Q8_0.gguf"]);
    team.score("Q4_0.gguf", 10, "");
    team.gate().is(0, &[]);
    team.build("model", 1, 80);
    team.gate().is(1, &["is only declared"]);
}

#[test]
fn a_waiver_covers_one_build_and_is_shown() {
    let team = Team::new("", "");
    team.build("model", 1, 60);
    team.repo.ok("waive model -m <b>Smaller</b>&");
    team.repo.ok("gate --base main --summary ../gate.md --junit ../gate.xml").is(0, &["Waiver: <b>Smaller</b>&"]);
    let [summary, junit] =
        ["md", "xml"].map(|kind| String::from_utf8(team.repo.read(&format!("../gate.{kind}"))).unwrap());
    assert!(summary.contains("Smaller") && !summary.contains("<b>"), "{summary}");
    assert!(junit.contains("failures=\"0\"") && junit.contains("&lt;b&gt;Smaller&lt;/b&gt;&amp;"), "{junit}");
    team.build("model", 2, 60);
    team.gate().is(1, &[WORSE]);
}

#[test]
fn a_policy_can_demand_signed_waivers() {
    let keys = Sandbox::bare();
    for name in ["listed", "other"] {
        Sandbox::finish(keys.command("ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", name])).is(0, &[]);
    }
    let team = Team::new(&format!("signers = [{:?}]", String::from_utf8(keys.read("listed.pub")).unwrap().trim()), "");
    team.build("model", 1, 60);
    team.repo.ok("waive model -m Fine");
    team.gate().is(1, &["does not count"]);
    for (name, code) in [("other", 1), ("listed", 0)] {
        team.repo.git(&format!(
            "-c gpg.format=ssh -c user.signingkey={} commit -q --amend --no-edit -S",
            keys.path(name).display()
        ));
        team.gate().is(code, &[]);
    }
}

#[test]
fn standings_show_ties_and_the_frontier_and_check_a_document() {
    let team = Team::new("", "");
    team.build("=close", 1, 78);
    team.repo.ok("quantize model --type Q8_0 -o small.gguf");
    team.score("small.gguf", 50, "");
    let rows = |options: &str| -> Vec<String> {
        let standings = team.repo.json(&format!("ledger {options}"))["protocols"][0]["standings"].clone();
        standings
            .as_array()
            .unwrap()
            .iter()
            .map(|row| format!("{} {} {}", row["name"].as_str().unwrap(), row["tier"], row["frontier"]))
            .collect()
    };
    assert_eq!(rows(""), ["model 1 true", "=close 1 false", "small.gguf 2 true"]);
    assert_eq!(rows("--family small.gguf"), ["model 1 true", "small.gguf 2 true"]);
    assert_eq!(
        (rows("--max-size 100KiB"), rows("main")),
        (vec!["small.gguf 1 true".into()], vec!["model 1 true".into()])
    );
    team.repo.ok("ledger --format csv").is(0, &["'=close"]);
    team.repo.ok("ledger --format markdown").is(0, &["| small.gguf |"]);

    team.repo.write("../README.md", "small scores 50/100 (50.0%).\n\nmodel scores 90/100.\nSomething got 78 of 100.\n");
    team.repo
        .run("ledger --check ../README.md")
        .is(1, &["README.md:3: no record gives 90/100 for model", "4 scores found, 1 unsupported"]);
    team.repo.write("../README.md", "model scores 87%.\n");
    team.repo.run("ledger --check ../README.md").is(1, &["87%"]);
    team.build("model", 3, 40);
    team.repo.write("../README.md", "model scores 80/100.\n");
    team.repo.run("ledger --check ../README.md").is(1, &["80/100"]);
    team.repo.ok("trace main:model --reverse").is(0, &["small.gguf"]);
    team.repo.ok("trace small.gguf --mermaid").is(0, &["flowchart", "-->"]);
    team.repo.git("switch -q main");
    assert_eq!(rows("--all")[2], "change:small.gguf 2 true");
}

#[test]
fn a_loss_counts_though_the_base_was_scored_on_the_branch() {
    let team = Team::new("", "");
    team.repo.git("switch -q main");
    team.replace("other", 5);
    team.repo.git("switch -qC change");
    team.build("other", 6, 30);
    team.gate().is(0, &["No tasks compare the two"]);
    team.score("main:other", 80, "");
    team.gate().is(1, &[WORSE]);
}

#[test]
fn trial_runs_are_neither_demanded_nor_dilute_the_test() {
    let team = Team::new("", "");
    ["--limit 5", "--limit 80"].iter().for_each(|limit| _ = team.score("model", 80, limit));
    team.land();
    team.build("model", 1, 74);
    assert!(!team.gate().is(1, &[WORSE]).stdout.contains("no score"));
    team.score("model", 74, "--limit 80");
    team.gate().is(1, &[WORSE]);
}

#[test]
fn a_waiver_covers_no_loss_that_is_found_later() {
    let team = Team::new("", "");
    team.replace("model", 1);
    team.repo.ok("verify model");
    team.repo.ok("waive model -m Unscored");
    team.gate().is(0, &["Waived: it has no score"]);
    team.repo.git("branch unscored");
    team.score("model", 30, "");
    team.gate().is(1, &[WORSE]);

    // Nor does a version that landed unscored shield the next.
    team.repo.git("switch -qC change unscored");
    team.land();
    team.build("model", 2, 10);
    team.gate().is(1, &[WORSE, "80 -> 10 of 100"]);
}

#[test]
fn an_anchor_sees_a_replacement_in_two_steps() {
    let team = Team::new("anchor = \"release\"", "");
    team.build("model-v2", 1, 30);
    team.gate().is(0, &[]);
    team.land();
    team.repo.ok("rm model");
    team.repo.git("commit -qm Retire");
    team.gate().is(1, &[WORSE, "in place of model"]);
}

#[test]
fn a_collapse_of_strict_passes_blocks() {
    let team = Team::new("", "");
    for (seed, strict) in [(1, 30), (2, 5)] {
        team.land();
        team.build("model", seed, 80);
        let rows: String = (0..40).map(|task| format!("{task},1,{}\n", task < strict)).collect();
        team.repo.write("../plus.csv", format!("task,outcome,strict\n{rows}"));
        team.repo.ok("eval model --from ../plus.csv --harness plus");
    }
    team.gate().is(1, &[WORSE, "(strict)", "30 -> 5 of 40"]);
}

#[test]
fn a_broken_policy_blocks_all_but_its_repair() {
    let team = Team::new("margn = 1", "");
    team.set_policy("[gate.paths.\"./modle/\"]\nmax_size = 1");
    team.gate().is(0, &[]);
    team.build("model", 1, 80);
    team.gate().is(1, &["main:scruple.toml", "margn"]);
    team.land();
    team.gate().is(0, &["rules for modle, where there is no artifact"]);
}
