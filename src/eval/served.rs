//! Asks a server every task of a battery, then judges the answers.

use std::collections::BTreeMap;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exam::Exam;
use super::journal::{Answer, Journal};
use super::serving::{Access, Serving};
use super::{Evaluation, Setup};
use crate::parallel::{in_flight, lock};
use crate::random::Stream;
use crate::record::{Identity, Measure, Protocol, Tasks, hash_json, to_json};
use crate::runtime::client::{Client, Question};
use crate::runtime::llama::server::Server;
use crate::{Error, Result, text};

const DEFAULT_MAX_TOKENS: usize = 2048;
/// The watchdog checks the server's health this often, in answers.
const WATCH_EVERY: usize = 10;

/// How a set of completions came to be: the parameters of its record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Generation {
    /// Any battery that judges them puts its own id and scorer here.
    pub protocol: Protocol,
    pub identity: Identity,
    /// Tells one draw from another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nonce: Option<String>,
}

pub struct Completions {
    pub generation: Generation,
    pub answers: Vec<Answer>,
}

impl Completions {
    pub fn to_file(&self) -> String {
        self.answers.iter().map(|answer| format!("{}\n", to_json(answer))).collect()
    }
}

/// What is needed to get the answers that are still missing.
struct Asking {
    serving: Serving,
    questions: Vec<Question>,
    settings: Value,
    samples: u32,
    journal: Option<Journal>,
}

struct Served<'a> {
    setup: Setup<'a>,
    exam: Box<dyn Exam>,
    ids: Vec<String>,
    generation: Generation,
    /// By the task's place, and the sample.
    answers: BTreeMap<(usize, u32), Answer>,
    asking: Option<Asking>,
}

pub fn plan<'a>(exam: Box<dyn Exam>, setup: Setup<'a>) -> Result<Box<dyn Evaluation + 'a>> {
    let (options, serving, mut ids) =
        (setup.options, Serving::of(&setup)?, setup.battery.kind.task_ids(&setup.battery.content));
    ids.truncate(options.limit());
    let questions: Vec<_> = (0..ids.len()).map(|place| exam.question(place, options.raw)).collect();
    let room = if serving.context == 0 { usize::MAX } else { serving.context };
    let max_tokens = options.max_tokens.map_or(DEFAULT_MAX_TOKENS.min(room / 2), Into::into);
    let is_recognition = matches!(questions.first(), Some(Question::FirstToken { .. }));
    if max_tokens >= room || is_recognition && options.is_draw() {
        let why = if is_recognition {
            "it reads the likeliest first token, so there is nothing to draw".into()
        } else {
            format!("{max_tokens} tokens leave no room for a prompt in a context of {room}")
        };
        return Err(Error::input(format!("cannot run {} with these options", setup.battery.name))
            .cause(why)
            .hint("see `scruple eval --help`"));
    }
    let mut settings = options.sampling();
    settings["max_tokens"] = if is_recognition { 1 } else { max_tokens }.into();
    let stated = to_json(&settings)
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, value)| format!(", {name} {value}"))
        .collect::<String>();
    let sampling = format!("{}{stated}", if options.is_draw() { "draw" } else { "greedy" });
    if serving.is_llama {
        // A cached prefix changes the batch, and so the logits.
        (settings["cache_prompt"], settings["repeat_penalty"]) = (json!(false), settings["repetition_penalty"].clone());
    } else if options.repetition_penalty.is_none() {
        // Strict servers refuse the fields that OpenAI's own does not have.
        settings.as_object_mut().into_iter().for_each(|fields| _ = fields.remove("repetition_penalty"));
    }
    serving.model.iter().for_each(|model| settings["model"] = json!(model));
    let protocol = Protocol {
        prompts: Some(hash_json(&questions).into()),
        parallel: Some(options.parallel.unwrap_or(1)),
        ..Protocol::new(setup.battery.id, [&exam.scorer(), &serving.runtime, &sampling], serving.context, ids.len())
    };
    let generation = Generation { protocol, identity: serving.identity, nonce: None };
    let asking = Asking { serving, questions, settings, samples: options.samples.unwrap_or(1), journal: None };
    Ok(Box::new(Served { setup, exam, ids, generation, answers: BTreeMap::new(), asking: Some(asking) }))
}

pub fn rescore<'a>(
    exam: Box<dyn Exam>,
    setup: Setup<'a>,
    completions: Completions,
) -> Result<Box<dyn Evaluation + 'a>> {
    let (Completions { mut generation, answers: given }, battery) = (completions, setup.battery);
    let (mut ids, mut answers) = (battery.kind.task_ids(&battery.content), BTreeMap::new());
    let mut places: BTreeMap<_, _> = ids.iter().cloned().zip((0..).map(|place| (place, 0))).collect();
    let refuse = |why: String| {
        Error::input(format!("the completions do not answer {}", battery.name))
            .cause(why)
            .hint("name the battery that they were made for")
    };
    for answer in given {
        let (place, count) =
            places.get_mut(&answer.task_id).ok_or_else(|| refuse(format!("it has no task {}", answer.task_id)))?;
        answers.insert((*place, *count), Answer { sample: *count, ..answer });
        *count += 1;
    }
    ids.truncate(answers.keys().last().map_or(1, |(place, _)| place + 1));
    let missing: Vec<_> = ids.iter().filter(|id| places[*id].1 == 0).collect();
    if !missing.is_empty() {
        return Err(refuse(format!("there are none for {}", text::some_of(&missing))));
    }
    generation.protocol =
        Protocol { battery: battery.id, scorer: exam.scorer(), items: ids.len(), ..generation.protocol };
    Ok(Box::new(Served { setup, exam, ids, generation, answers, asking: None }))
}

impl Served<'_> {
    fn ask_all(&self, client: &Client, wanted: &[(usize, u32)]) -> (Vec<Answer>, Result<()>) {
        let asking @ Asking { questions, journal, .. } = self.asking.as_ref().expect("there is a server");
        let (exam, ids, journal) = (&self.exam, &self.ids, journal.as_ref().expect("it has been opened"));
        let task = self.setup.workshop.task(&format!("Asking {}", self.setup.subject.name), wanted.len());
        let answers = Mutex::new(Vec::new());
        let (settings, is_draw) = (&asking.settings, self.generation.protocol.is_draw());
        let answer = |at: usize, (place, sample): (usize, u32)| {
            if at.is_multiple_of(WATCH_EVERY) {
                client.check_health()?;
            }
            let mut settings = settings.clone();
            if is_draw {
                settings["seed"] = (Stream::new(journal.nonce, &ids[place]).at(sample.into()) >> 33).into();
            }
            let reply = client.ask(&questions[place], settings)?;
            let (completion, is_cut) = (exam.completion(place, &questions[place], &reply), !reply.likeliest.is_empty());
            Ok(Answer {
                reply: Some(reply.text).filter(|text| *text != completion),
                finish_reason: Some(reply.finish_reason).filter(|_| !is_cut),
                tokens: reply.tokens,
                task_id: ids[place].clone(),
                completion,
                sample,
            })
        };
        let ended = in_flight(wanted.len(), self.generation.protocol.parallel.unwrap_or(1), |(), at| {
            let stopped = || format!("the run stopped at task {}, and nothing was scored", ids[wanted[at].0]);
            let answer = answer(at, wanted[at]).map_err(|error: Error| error.within(stopped()))?;
            journal.append(&answer)?;
            lock(&answers).push(answer);
            task.advance(1);
            Ok(())
        });
        (std::mem::take(&mut *lock(&answers)), ended.map(drop))
    }

    fn keep(&mut self, answers: Vec<Answer>) {
        let places: BTreeMap<_, _> = self.ids.iter().zip(0..).collect();
        self.answers.extend(
            answers.into_iter().filter_map(|answer| Some(((*places.get(&answer.task_id)?, answer.sample), answer))),
        );
    }

    fn complete(&mut self, places: &[usize]) -> Result<()> {
        let (Some(asking), workshop) = (&mut self.asking, self.setup.workshop.clone()) else { return Ok(()) };
        let samples = asking.samples;
        if asking.journal.is_none() {
            let name = hash_json(&(self.setup.subject.id, &self.generation, &asking.serving.model)).to_string();
            let (journal, answers) = Journal::open(&workshop.journals, &name)?;
            self.generation.nonce = self.generation.protocol.is_draw().then(|| format!("{:016x}", journal.nonce));
            asking.journal = Some(journal);
            if !answers.is_empty() {
                workshop.progress.note(&format!("resuming after {}", text::count(answers.len(), "answer")));
            }
            self.keep(answers);
        }
        let all = places.iter().flat_map(|&place| (0..samples).map(move |sample| (place, sample)));
        let wanted: Vec<_> = all.filter(|key| !self.answers.contains_key(key)).collect();
        let (answers, ended) = match &self.asking.as_ref().expect("it was there").serving.access {
            _ if wanted.is_empty() => return Ok(()),
            Access::Running(client) => self.ask_all(client, &wanted),
            Access::Start(settings) => {
                let mut server = Server::start(self.setup.subject.gguf_path(&workshop)?, settings)?;
                let (answers, ended) = self.ask_all(&server.client, &wanted);
                if ended.is_err() && server.process.status()?.is_some() {
                    workshop.progress.warn(&server.process.failure("died").to_string());
                }
                (answers, ended)
            }
        };
        self.keep(answers);
        ended.map_err(|error| {
            error.hint("the answers so far are kept; put it right, and run the command again to resume")
        })
    }
}

impl Evaluation for Served<'_> {
    fn protocol(&self) -> &Protocol {
        &self.generation.protocol
    }

    fn identity(&self) -> Identity {
        self.generation.identity
    }

    fn run(&mut self, tasks: Option<&[usize]>) -> Result<Measure> {
        let places = tasks.map_or_else(|| (0..self.ids.len()).collect(), <[_]>::to_vec);
        self.complete(&places)?;
        let of_task = |&place: &usize| self.answers.range((place, 0)..=(place, u32::MAX));
        let answers = || places.iter().flat_map(of_task);
        let judged: Vec<_> = answers().map(|((place, _), answer)| (*place, answer.completion.as_str())).collect();
        let has_reasons = answers().any(|(_, answer)| answer.finish_reason.is_some());
        let tasks = Tasks {
            outcomes: self.exam.judge(&judged, &self.setup.workshop)?.into_iter().collect(),
            empty: Some(judged.iter().map(|(_, completion)| completion.trim().is_empty()).collect()),
            truncated: has_reasons
                .then(|| answers().map(|(_, answer)| answer.finish_reason.as_deref() == Some("length")).collect()),
            ..Tasks::default()
        };
        Ok(Measure::Tasks(tasks.with_samples(places.iter().map(|place| of_task(place).count() as u32).collect())))
    }

    fn completions(&self) -> Option<Completions> {
        Some(Completions { generation: self.generation.clone(), answers: self.answers.values().cloned().collect() })
    }

    fn forget_progress(&mut self) {
        self.asking.take().and_then(|asking| asking.journal).into_iter().for_each(Journal::remove);
    }
}
