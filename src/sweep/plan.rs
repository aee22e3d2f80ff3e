//! A sweep's plan. Each section holds a command's options, and any list in it is an axis of the grid.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Execute;
use crate::quantize::calibrate;
use crate::repo::Repo;
use crate::tensor::rounding::Effort;
use crate::{Error, IoContext, Result, merge, text, workflow};

const MOST_BUILDS: usize = 10_000;
const USUAL_FINALISTS: usize = 3;
/// The options whose values are references, and those whose values are small files.
const REFERENCES: [&str; 4] = ["imatrix", "calibration", "battery", "against"];
const FILES: [&str; 3] = ["relief", "netpred", "text"];
/// With any of these, `quantize` needs no calibration made for it.
const UNCALIBRATED: [&str; 5] = ["type", "imatrix", "calibration", "allocator", "utility"];
/// The sweep itself decides these.
const RESERVED: [&str; 7] = ["output", "dry-run", "show-config", "show-floors", "no-commit", "no-checkout", "from"];
const RECIPE: &str = "recipe.yml";

type Section = BTreeMap<String, Value>;
/// One value for each key, and a name made of those that vary.
type Point = (Vec<(String, String)>, String);

/// What one job needs of a cluster.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Resources {
    pub cpus: Option<u16>,
    pub gpus: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    source: Option<Value>,
    output: Option<String>,
    merge: Option<Section>,
    calibrate: Option<Section>,
    quantize: Option<Section>,
    rank: Option<Section>,
    finals: Option<Section>,
    finalists: Option<usize>,
    #[serde(default)]
    resources: Resources,
}

/// One command.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub arguments: Vec<String>,
    /// The references that it reads.
    pub inputs: Vec<String>,
    /// The text of each file that an argument names, by the argument's place.
    pub files: BTreeMap<usize, String>,
    pub output: Option<String>,
}

impl Job {
    fn new(command: &str, source: &str, options: &[(String, String)], output: Option<String>) -> Self {
        let mut job = Self {
            arguments: vec![command.into(), source.into()],
            inputs: vec![source.into()],
            output,
            ..Self::default()
        };
        for (name, value) in options.iter().filter(|(_, value)| value != "false") {
            job.inputs.extend(REFERENCES.contains(&name.as_str()).then(|| value.clone()));
            match value.as_str() {
                "true" => job.arguments.push(format!("--{name}")),
                _ if FILES.contains(&name.as_str()) => job.arguments.extend([format!("--{name}"), value.clone()]),
                _ => job.arguments.push(format!("--{name}={value}")),
            }
        }
        job.arguments
            .extend(job.output.iter().flat_map(|output| [format!("--output={output}"), "--no-checkout".into()]));
        job
    }

    /// Takes in the small files that it names, so that it can run elsewhere.
    pub fn with_files(&self, repo: &Repo) -> Result<Self> {
        let mut job = self.clone();
        for (at, pair) in self
            .arguments
            .windows(2)
            .enumerate()
            .filter(|(_, pair)| FILES.iter().any(|name| pair[0] == format!("--{name}")))
        {
            job.files.insert(at + 1, text::read(&repo.locate(&pair[1]))?);
        }
        Ok(job)
    }

    pub fn line(&self) -> String {
        format!("scruple {}", self.arguments.iter().map(|word| text::quoted(word)).collect::<Vec<_>>().join(" "))
    }

    pub fn run(&self, repo: &mut Repo, execute: Execute) -> Result<Value> {
        repo.progress.note(&self.line());
        let (scratch, mut arguments) = (repo.scratch()?, self.arguments.clone());
        for (at, argument) in arguments.iter_mut().enumerate().filter(|(at, _)| self.files.contains_key(at)) {
            let file = scratch.path().join(if argument == RECIPE { RECIPE.into() } else { at.to_string() });
            std::fs::write(&file, &self.files[&at]).cannot("write", &file)?;
            *argument = file.to_string_lossy().into();
        }
        execute(repo, &arguments).map_err(|error| error.within(format!("the sweep stopped at `{}`", self.line())))
    }
}

pub struct Plan {
    pub sources: Vec<String>,
    pub resources: Resources,
    output: String,
    merges: Vec<Job>,
    calibrate: Option<Point>,
    needs_calibration: bool,
    quantize: Vec<Point>,
    rank: Option<Point>,
    finals: Vec<Point>,
    finalists: usize,
}

fn words(value: &Value) -> Option<Vec<String>> {
    let word = |value: &Value| {
        value.as_str().map(String::from).or((value.is_number() || value.is_boolean()).then(|| value.to_string()))
    };
    value
        .as_array()
        .map_or_else(|| Some(vec![word(value)?]), |list| list.iter().map(word).collect())
        .filter(|words| !words.is_empty())
}

fn slug(text: &str) -> String {
    text.trim_end_matches('/')
        .rsplit('/')
        .next()
        .unwrap_or(text)
        .trim_end_matches(".gguf")
        .replace(|c: char| !c.is_alphanumeric() && !"._-".contains(c), "_")
}

fn grid(section: &Section, spell: impl Fn(&str) -> String) -> std::result::Result<Vec<Point>, String> {
    let mut points: Vec<Point> = vec![Default::default()];
    for (key, value) in section {
        let (key, values) =
            (spell(key), words(value).ok_or(format!("`{key}` is neither one value nor a list of them"))?);
        if RESERVED.contains(&key.as_str()) {
            return Err(format!("a section cannot set `{key}`"));
        }
        if points.len() * values.len() > MOST_BUILDS {
            return Err(format!("its grid has over {MOST_BUILDS} points"));
        }
        let extend = |(options, name): &Point, value: &String| {
            let part = if values.len() > 1 { format!("_{}-{}", slug(&key), slug(value)) } else { String::new() };
            ([&options[..], &[(key.clone(), value.clone())]].concat(), format!("{name}{part}"))
        };
        points = points.iter().flat_map(|point| values.iter().map(|value| extend(point, value))).collect();
    }
    Ok(points)
}

impl Plan {
    pub fn read(repo: &Repo, path: &Path) -> Result<Self> {
        let invalid = |why: String| {
            Error::input(format!("{} is not a valid plan", path.display()))
                .cause(why)
                .hint("docs/sweep.md shows the form")
        };
        let options = serde_saphyr::options! { strict_booleans: true };
        let file: File = serde_saphyr::from_str_with_options(&text::read(&repo.locate(path))?, options)
            .map_err(|error| invalid(error.to_string()))?;
        let points = |section: &Option<Section>| {
            section
                .as_ref()
                .map_or(Ok(Vec::new()), |section| grid(section, |key| key.replace('_', "-")).map_err(invalid))
        };
        let one = |section: &Option<Section>| match points(section)? {
            points if points.len() > 1 => Err(invalid(
                "`calibrate` and `rank` take no lists, since every candidate must be measured alike".into(),
            )),
            mut points => Ok(points.pop()),
        };
        let has = |section: &Option<Section>, keys: &[&str]| {
            section.iter().flatten().any(|(key, _)| keys.contains(&key.as_str()))
        };
        let needs_calibration = file.quantize.is_some() && !has(&file.quantize, &UNCALIBRATED);
        let mut plan = Self {
            sources: file.source.as_ref().and_then(words).unwrap_or_default(),
            resources: file.resources,
            output: file.output.unwrap_or(format!("sweeps/{}", path.file_stem().unwrap_or_default().to_string_lossy())),
            merges: Vec::new(),
            calibrate: one(&file.calibrate)?,
            needs_calibration,
            quantize: points(&file.quantize)?,
            rank: one(&file.rank)?,
            finals: points(&file.finals)?,
            finalists: file.finalists.unwrap_or(USUAL_FINALISTS),
        };
        if plan.sources.is_empty() == file.merge.is_none() {
            return Err(invalid("it needs either a `source` or a `merge`".into()));
        }
        if file.rank.is_none() && file.finals.is_some() {
            return Err(invalid("`finals` needs a `rank`, which chooses the finalists".into()));
        }
        if let Some(mut section) = file.merge {
            let recipe = section
                .remove("recipe")
                .and_then(|recipe| words(&recipe))
                .ok_or_else(|| invalid("`merge` names no `recipe`".into()))?;
            for recipe in &recipe {
                let beside = path.with_file_name(recipe);
                let template =
                    text::read(&repo.locate(if repo.locate(&beside).exists() { &beside } else { Path::new(recipe) }))?;
                for point in grid(&section, str::to_owned).map_err(invalid)? {
                    plan.merges.push(
                        plan.merge(recipe, template.clone(), &point).map_err(|error| invalid(error.to_string()))?,
                    );
                }
            }
        }
        let (is_own_source, sources) = (plan.quantize.is_empty(), plan.sources.len().max(plan.merges.len()));
        if file.rank.is_some() && (sources > 1 || is_own_source) && !has(&file.rank, &["against"]) {
            return Err(invalid(
                "its candidates do not come from one model, so `rank` needs `against` to measure KLD from".into(),
            ));
        }
        let merged: Vec<_> =
            plan.merges.iter().filter_map(|job| job.output.clone()).chain(plan.sources.clone()).collect();
        let mut outputs = std::collections::HashSet::new();
        if sources * plan.quantize.len().max(1) > MOST_BUILDS {
            return Err(invalid(format!("it makes over {MOST_BUILDS} builds")));
        }
        match plan.merges.iter().chain(&plan.quantizations(&merged)).find(|job| !outputs.insert(job.output.clone())) {
            Some(job) => {
                Err(invalid(format!("two of its builds would both be {}", job.output.as_deref().unwrap_or_default())))
            }
            None => Ok(plan),
        }
    }

    /// Each `${name}` in the recipe takes the point's value. `seed` is the merge's own option.
    fn merge(&self, file: &str, mut recipe: String, (values, name): &Point) -> Result<Job> {
        let (seeds, values): (Vec<_>, Vec<_>) = values.iter().cloned().partition(|(key, _)| key == "seed");
        for (key, value) in values {
            let mark = format!("${{{key}}}");
            recipe = recipe
                .contains(&mark)
                .then(|| recipe.replace(&mark, &value))
                .ok_or_else(|| Error::input(format!("{file} has no {mark}")))?;
        }
        let documents = merge::parse(&recipe, file, &merge::Options::default())?;
        let is_outside = |input: &&String| documents.iter().all(|document| document.name.as_ref() != Some(input));
        let inputs = documents.iter().flat_map(|document| &document.inputs).filter(is_outside).cloned().collect();
        let output = format!("{}/{}{name}", self.output, slug(&Path::new(file).with_extension("").to_string_lossy()));
        Ok(Job { inputs, files: [(1, recipe)].into(), ..Job::new("merge", RECIPE, &seeds, Some(output)) })
    }

    pub fn merges(&self, _: &[String]) -> Vec<Job> {
        self.merges.clone()
    }

    /// What makes the calibration that a build with these options needs.
    fn calibration(&self, source: &str, options: &[(String, String)]) -> Option<Job> {
        let is_high = options.iter().any(|(key, value)| key == "effort" && value == "high");
        let longer =
            (vec![("chunks".into(), calibrate::Recipe::for_effort(Effort::High).chunks.to_string())], "_high".into());
        let usual = self.needs_calibration.then(|| if is_high { longer } else { Point::default() });
        let (options, name) = self.calibrate.clone().or(usual)?;
        Some(Job::new(
            "calibrate",
            source,
            &options,
            Some(format!("{}/{}{name}.calibration", self.output, slug(source))),
        ))
    }

    pub fn calibrations(&self, sources: &[String]) -> Vec<Job> {
        let needs = |source| {
            self.quantize
                .iter()
                .map(|(options, _)| &options[..])
                .chain(self.quantize.is_empty().then_some(&[][..]))
                .filter_map(move |options| self.calibration(source, options))
        };
        let jobs: BTreeMap<_, _> =
            sources.iter().map(String::as_str).flat_map(needs).map(|job| (job.output.clone(), job)).collect();
        jobs.into_values().collect()
    }

    pub fn quantizations(&self, sources: &[String]) -> Vec<Job> {
        let job = |source: &String, (options, name): &Point| {
            let calibration =
                self.calibration(source, options).and_then(|job| Some(("calibration".into(), job.output?)));
            let options: Vec<_> = options.iter().cloned().chain(calibration).collect();
            Job::new("quantize", source, &options, Some(format!("{}/{}{name}.gguf", self.output, slug(source))))
        };
        sources.iter().flat_map(|source| self.quantize.iter().map(move |point| job(source, point))).collect()
    }

    /// Refuses what the jobs themselves would refuse only after hours of building.
    pub fn check(&self, repo: &mut Repo) -> Result<()> {
        let jobs = self.all_jobs();
        let outputs: BTreeSet<_> = jobs.iter().filter_map(|job| job.output.as_ref()).collect();
        outputs.iter().try_for_each(|output| repo.path(output).map(drop))?;
        jobs.iter().try_for_each(|job| job.with_files(repo).map(drop))?;
        let given: BTreeSet<_> =
            jobs.iter().flat_map(|job| &job.inputs).filter(|input| !outputs.contains(input)).collect();
        given.into_iter().try_for_each(|typed| repo.stored(typed).map(drop))?;
        for (section, points, wants_text) in [("rank", self.rank.as_slice(), true), ("finals", &self.finals, false)] {
            for (_, typed) in points.iter().flat_map(|(options, _)| options).filter(|(key, _)| key == "battery") {
                if workflow::battery_kind(repo, typed)?.is_text() != wants_text {
                    return Err(Error::input(format!("`{section}` cannot take {typed}"))
                        .hint("`rank` takes a text, and `finals` takes tasks"));
                }
            }
        }
        Ok(())
    }

    pub fn ranking(&self, builds: &[String]) -> Vec<Job> {
        self.rank
            .iter()
            .flat_map(|(options, _)| builds.iter().map(|build| Job::new("eval", build, options, None)))
            .collect()
    }

    pub fn finalists(&self) -> usize {
        if self.finals.is_empty() { 0 } else { self.finalists }
    }

    /// One stage for each battery, since one may judge another's completions.
    pub fn finals(&self, builds: &[String]) -> Vec<Vec<Job>> {
        self.finals
            .iter()
            .map(|(options, _)| builds.iter().map(|build| Job::new("eval", build, options, None)).collect())
            .collect()
    }

    /// Every job, if all builds pass and the first ones are the finalists.
    pub fn all_jobs(&self) -> Vec<Job> {
        let outputs = |jobs: &[Job], otherwise: &[String]| {
            if jobs.is_empty() {
                otherwise.to_vec()
            } else {
                jobs.iter().filter_map(|job| job.output.clone()).collect()
            }
        };
        let sources = outputs(&self.merges, &self.sources);
        let quantizations = self.quantizations(&sources);
        let builds = outputs(&quantizations, &sources);
        let finals = self.finals(&builds[..builds.len().min(self.finalists)]).concat();
        [self.merges.clone(), self.calibrations(&sources), quantizations, self.ranking(&builds), finals].concat()
    }
}
