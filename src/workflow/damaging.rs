//! `damage`: labels each group of tensors with what lowering it costs, and trains Gnom on the labels.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::batteries::{find_battery, open_battery};
use super::building::resolve_all;
use super::quantizing::calibrated;
use super::scoring::subject_of;
use crate::eval::{self, Battery, Setup, Subject};
use crate::quantize::damage::{Teacher, gini};
use crate::quantize::gnom::{self, Gnom};
use crate::quantize::{self, calibrate};
use crate::record::*;
use crate::repo::{Change, Reference, Repo};
use crate::store::durable;
use crate::tensor::Dtype;
use crate::verdict::stats::spearman;
use crate::{Error, IoContext, Result, text};

const BASELINE: &str = "BASELINE";
/// A unit that has failed this often gets a label of `null`, and is never tried again.
const MOST_FAILURES: usize = 2;

pub struct DamageOptions {
    /// The model, and then a calibration or any imatrices.
    pub sources: Vec<String>,
    pub is_calibrated: bool,
    pub battery: Option<String>,
    /// The baseline's type, and the lower one.
    pub types: [Dtype; 2],
    /// Tags or single tensors' tags. All units if it is empty.
    pub units: Vec<String>,
    pub run: eval::Options,
    pub labels: PathBuf,
    /// Where Gnom's predictions go.
    pub predictions: Option<PathBuf>,
}

/// A line of the labels file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    pub unit: String,
    pub tensors: Vec<String>,
    pub ppl: Option<f64>,
    pub kld: Option<f64>,
    pub damage: Option<f64>,
    pub damage_kld: Option<f64>,
    pub predicted_kld: Option<f64>,
    /// In the baseline's line, and a failure's: what the labels were measured on and with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settings: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Damaged {
    pub file: PathBuf,
    pub baseline: Line,
    /// Most damaging first. Those that are censored come last.
    pub labels: Vec<Line>,
    /// The units that failed this time, and will be tried once more.
    pub failed: Vec<String>,
    pub gini: f64,
    pub gini_kld: f64,
    /// The units that did better for being lowered.
    pub reliefs: Vec<String>,
    /// Rank correlations of the measured KLD with the calibration's prediction, and with Gnom's on held-out units.
    pub calibration_correlation: Option<f64>,
    pub gnom_correlation: Option<f64>,
}

/// A line that a kill cut short is passed over.
fn read_lines(path: &Path) -> Result<Vec<Line>> {
    let text = if path.exists() { text::read(path)? } else { String::new() };
    Ok(text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect())
}

/// It takes the place of any such line.
fn append(path: &Path, line: &impl Serialize) -> Result<()> {
    let mut bytes = if path.exists() { std::fs::read(path).cannot("read", path)? } else { Vec::new() };
    let last = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
    if serde_json::from_slice::<Line>(&bytes[last..]).is_ok() {
        bytes.push(b'\n')
    } else {
        bytes.truncate(last)
    }
    durable::write(path, &[bytes, format!("{}\n", to_json(line)).into()].concat())
}

fn chosen_units(teacher: &Teacher, wanted: &[String]) -> Result<Vec<usize>> {
    let is_named = |at: usize, name: &String| {
        teacher.units[at].tag == name.trim() || teacher.units[at].tag.split('+').any(|tag| tag == name.trim())
    };
    let all = 0..teacher.units.len();
    if let Some(unknown) = wanted.iter().find(|name| !all.clone().any(|at| is_named(at, name))) {
        let known: Vec<_> = teacher.units.iter().map(|unit| &unit.tag).collect();
        return Err(Error::input(format!("there is no unit {unknown}"))
            .hint(format!("the units are {}", text::some_of(&known))));
    }
    Ok(all.filter(|&at| wanted.is_empty() || wanted.iter().any(|name| is_named(at, name))).collect())
}

pub fn damage(repo: &mut Repo, options: &DamageOptions) -> Result<Damaged> {
    let battery = match &options.battery {
        Some(typed) => find_battery(repo, typed).and_then(|stored| open_battery(repo, &stored))?,
        None => Battery {
            kind: &eval::KINDS[0],
            id: hash_json(&eval::sample_text()).into(),
            name: "the built-in text".into(),
            content: eval::sample_text(),
        },
    };
    if !battery.kind.is_text() {
        return Err(Error::input(format!("{} holds tasks, and task scores never steer an allocator", battery.name))
            .hint("give a text battery"));
    }
    let (mut references, mut is_calibrated) =
        (resolve_all(repo, &options.sources.iter().map(String::as_str).collect::<Vec<_>>())?, options.is_calibrated);
    if references.len() == 1 && !options.run.uses_llama {
        quantize::Source::open(&repo.files(&references[0])?)?
            .decoder()
            .map_err(|error| error.hint("`--runtime llama.cpp` runs more architectures"))?;
        (references, is_calibrated) =
            (calibrated(repo, &references[0], calibrate::Recipe::for_effort(Default::default()), None)?, true);
    }
    let stored =
        references.iter().map(|reference| repo.adopt(reference, &mut Change::default())).collect::<Result<Vec<_>>>()?;
    let files =
        stored.iter().map(|stored| repo.files(&Reference::Stored(stored.clone()))).collect::<Result<Vec<_>>>()?;
    let (mut teacher, workshop, reference) =
        (Teacher::open(&files, is_calibrated, options.types)?, repo.workshop(), subject_of(repo, &stored[0], true)?);
    let units = chosen_units(&teacher, &options.units)?;

    let (file, ids) =
        (repo.locate(&options.labels), stored.iter().map(|stored| stored.artifact().id).collect::<Vec<_>>());
    let (failures_file, settings) = (
        file.with_extension("failures.jsonl"),
        hash_json(&(ids, battery.id, options.types, options.run.to_parameters())).to_string(),
    );
    let (mut lines, mut failures, mut failed) = (read_lines(&file)?, read_lines(&failures_file)?, Vec::new());
    failures.retain(|line| line.settings.as_ref() == Some(&settings));
    let is_labelled = |at: &usize| units.contains(at) || lines.iter().any(|line| line.unit == teacher.units[*at].tag);
    if options.predictions.is_some() {
        require_examples((0..teacher.units.len()).filter(is_labelled).count())?;
    }
    if file.metadata().is_ok_and(|file| file.len() > 0)
        && lines.first().and_then(|line| line.settings.as_ref()) != Some(&settings)
    {
        return Err(Error::input(format!(
            "{} does not hold labels for this model, text and types",
            options.labels.display()
        ))
        .hint("name another file with -o"));
    }
    let measure = |teacher: &mut Teacher, unit: Option<usize>| {
        let deadline = options
            .run
            .access
            .timeout
            .filter(|_| unit.is_some() && !options.run.uses_llama)
            .map(|timeout| Instant::now() + timeout);
        let name = unit.map_or(BASELINE, |unit| &teacher.units[unit].tag).to_owned();
        let subject = Subject::new(
            reference.id,
            &name,
            Ok(teacher.build(unit, deadline, &workshop).map_err(|error| ("quant", error))?),
        );
        let setup = Setup {
            subject: &subject,
            reference: Some(&reference),
            battery: &battery,
            options: &options.run,
            workshop: workshop.clone(),
        };
        let Measure::Text(signals) = setup.plan().and_then(|mut run| run.run(None)).map_err(|error| ("ppl", error))?
        else {
            unreachable!("it is a text")
        };
        Ok(Line { unit: name, ppl: Some(signals.ppl()), kld: signals.mean_kld(), ..Line::default() })
    };
    if lines.is_empty() {
        lines.push(Line {
            settings: Some(settings.clone()),
            ..measure(&mut teacher, None).map_err(|(_, error): (&str, Error)| error)?
        });
        append(&file, &lines[0])?;
    }
    let baseline = lines.remove(0);
    for (done, &at) in units.iter().enumerate() {
        let (tag, tensors) = (teacher.units[at].tag.clone(), teacher.units[at].tensors.clone());
        if lines.iter().any(|line| line.unit == tag) {
            continue;
        }
        repo.progress.note(&format!("unit {} of {}: {tag}", done + 1, units.len()));
        let less = |own: Option<f64>, base: Option<f64>| Some(own? - base?);
        let line = match measure(&mut teacher, Some(at)) {
            Ok(line) => {
                let predicted_kld = teacher.predicted_kld(&teacher.units[at])?;
                Line {
                    tensors,
                    damage: less(line.ppl, baseline.ppl),
                    damage_kld: less(line.kld, baseline.kld),
                    predicted_kld,
                    ..line
                }
            }
            Err((stage, error)) => {
                repo.progress.warn(&format!("{tag} failed: {error}"));
                append(
                    &failures_file,
                    &json!({ "unit": tag, "status": "failed", "stage": stage, "error": error.to_string(), "settings": settings }),
                )?;
                failures.push(Line { unit: tag.clone(), ..Line::default() });
                if failures.iter().filter(|line| line.unit == tag).count() < MOST_FAILURES {
                    failed.push(tag);
                    continue;
                }
                Line { unit: tag, tensors, ..Line::default() }
            }
        };
        append(&file, lines.push_mut(line))?;
    }

    let gnom_correlation =
        options.predictions.as_ref().map(|path| train(&teacher, &lines, &repo.locate(path))).transpose()?.flatten();
    let (predicted, measured): (Vec<_>, Vec<_>) =
        lines.iter().filter_map(|line| line.predicted_kld.zip(line.damage_kld)).unzip();
    let spread = |of: fn(&Line) -> Option<f64>| gini(&lines.iter().filter_map(of).collect::<Vec<_>>());
    let (gini, gini_kld) = (spread(|line| line.damage), spread(|line| line.damage_kld));
    lines.sort_by(|a, b| b.damage_kld.unwrap_or(f64::MIN).total_cmp(&a.damage_kld.unwrap_or(f64::MIN)));
    let reliefs = lines
        .iter()
        .filter(|line| line.damage.is_some_and(|damage| damage < 0.0))
        .map(|line| line.unit.clone())
        .collect();
    let calibration_correlation = spearman(&predicted, &measured);
    Ok(Damaged {
        file: options.labels.clone(),
        baseline,
        labels: lines,
        failed,
        gini,
        gini_kld,
        reliefs,
        calibration_correlation,
        gnom_correlation,
    })
}

fn require_examples(count: usize) -> Result<()> {
    if count >= gnom::FEWEST_EXAMPLES {
        return Ok(());
    }
    Err(Error::input(format!("Gnom needs {} labelled units, and would have {count}", gnom::FEWEST_EXAMPLES))
        .hint("label more, or leave out --gnom"))
}

/// Writes a prediction for every unit, labelled or not. Censored labels are left out, never guessed.
fn train(teacher: &Teacher, lines: &[Line], path: &Path) -> Result<Option<f64>> {
    let features: BTreeMap<_, _> = teacher.units.iter().map(|unit| &unit.tag).zip(teacher.features()?).collect();
    let examples: Vec<_> =
        lines.iter().filter_map(|line| features.get(&line.unit).copied().zip(line.damage_kld)).collect();
    require_examples(examples.len())?;
    let gnom = Gnom::train(&examples);
    let predictions: BTreeMap<_, _> = features.iter().map(|(tag, features)| (tag, gnom.predict(features))).collect();
    durable::write(path, format!("{:#}\n", json!(predictions)).as_bytes())
        .map(|()| gnom::held_out_correlation(&examples))
}
