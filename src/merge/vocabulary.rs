//! Lines up the inputs' embeddings by token, or refuses inputs whose tokens do not line up.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::input::{Held, Input};
use super::recipe::{ModelRef, Recipe, RowSource, TokenizerRules, VocabularySource};
use crate::format::Tensor;
use crate::format::output::OutputTensor;
use crate::parallel::spans;
use crate::runtime::{Tokenizer, older_files};
use crate::tensor::kernels;
use crate::{Error, Result, text};

const UNION_HINT: &str = "add `tokenizer: {source: union}` to the recipe, to line the embeddings up by token";
const MAX_ROWS: usize = older_files::MAX_TOKENS as usize;

/// The output's tokens.
pub struct Vocabulary {
    /// The model whose tokenizer is extended.
    pub source: ModelRef,
    /// By id. A tokenizer may leave ids unused.
    pub tokens: Vec<Option<String>>,
    /// How many of them are the source's own.
    pub own: usize,
    pub rows: usize,
}

/// The tokens that have a row in the model, by id.
pub fn tokens_of(input: &Input) -> Result<Vec<Option<String>>> {
    let rows = input.vocabulary_rows().unwrap_or(MAX_ROWS).min(MAX_ROWS);
    let mut tokens = Vec::new();
    for (id, token) in Tokenizer::tokens_of(&input.model)?.into_iter().filter(|(id, _)| (*id as usize) < rows) {
        tokens.resize(id as usize, None);
        tokens.push(Some(token));
    }
    Ok(tokens)
}

/// Without tokenizer rules, rows merge by index, so every index must mean one token.
/// Returns the vocabulary that is left if embeddings were cut.
pub fn require_same(
    recipe: &Recipe,
    inputs: &mut BTreeMap<ModelRef, Input>,
    warnings: &mut Vec<String>,
) -> Result<Option<Vocabulary>> {
    let models = recipe.end_models();
    let sizes = || models.iter().filter_map(|model| inputs[model].vocabulary_rows());
    let cut =
        sizes().min().filter(|&smallest| recipe.options.truncate_embeddings && sizes().any(|rows| rows != smallest));
    let donor = &inputs[&models[0]];
    let tokenizer_files = |input: &Input| {
        let present =
            older_files::FILES.iter().chain(&["added_tokens.json"]).filter_map(|name| input.model.files.get(name));
        present.map(|blob| blob.read_vec(0, blob.size().min(text::MAX_TEXT_BYTES) as usize)).collect::<Result<Vec<_>>>()
    };
    let (donor_files, donor_tokens) = (tokenizer_files(donor)?, std::cell::LazyCell::new(|| tokens_of(donor)));
    for other in models[1..].iter().map(|model| &inputs[model]) {
        let differ = |how: String| {
            let hint =
                if donor.model.is_gguf() { "merge the checkpoints, with a `tokenizer` rule" } else { UNION_HINT };
            Error::input(format!("{} and {} have different vocabularies", donor.label, other.label))
                .cause(how)
                .hint(hint)
        };
        if let (Some(a), Some(b), None) = (donor.vocabulary_rows(), other.vocabulary_rows(), cut)
            && a != b
        {
            return Err(differ(format!(
                "{} has {a} rows in one and {b} in the other",
                donor.embedding.as_deref().unwrap_or("the embedding")
            )));
        }
        if !donor.model.is_gguf() && donor_files == tokenizer_files(other)? {
            continue;
        }
        let (ours, theirs) = match (&*donor_tokens, &tokens_of(other)) {
            (Ok(ours), Ok(theirs)) => (ours, theirs.clone()),
            (Err(error), _) | (_, Err(error)) => {
                warnings.push(format!("rows merge by index, with no check that the tokens agree: {error}"));
                continue;
            }
        };
        for (id, (a, b)) in ours.iter().zip(theirs).enumerate() {
            if let (Some(a), Some(b)) = (a, b)
                && *a != b
            {
                return Err(differ(format!("token {id} is {a:?} in one and {b:?} in the other")));
            }
        }
    }
    let Some(rows) = cut else { return Ok(None) };
    let mut tokens = donor_tokens.clone().unwrap_or_default();
    tokens.truncate(rows);
    for (_, input) in inputs.iter_mut().filter(|(model, _)| models.contains(model)) {
        for name in input.vocabulary_tensors() {
            input.tensors.entry(name).and_modify(|held| held.tensor.info.shape[0] = rows);
        }
    }
    Ok(Some(Vocabulary { source: models[0], own: tokens.len(), tokens, rows }))
}

/// The rows whose mean is one output row: each by a model's position and a row of its own.
type Row = Vec<(usize, usize)>;

/// Builds the output vocabulary and rearranges every input's embedding and head to match it.
pub fn align(recipe: &Recipe, rules: &TokenizerRules, inputs: &mut BTreeMap<ModelRef, Input>) -> Result<Vocabulary> {
    let models = recipe.models();
    let position =
        |wanted: ModelRef| models.iter().position(|&model| model == wanted).expect("the recipe lists its models");
    let lists = models.iter().map(|model| tokens_of(&inputs[model])).collect::<Result<Vec<_>>>()?;
    let ids: Vec<HashMap<&str, usize>> = lists
        .iter()
        .map(|list| list.iter().enumerate().filter_map(|(id, token)| Some((token.as_deref()?, id))).collect())
        .collect();
    let merged: Vec<usize> =
        (0..models.len()).filter(|&at| recipe.sources().any(|source| source.model == models[at])).collect();

    let source = if let VocabularySource::Model(model) = rules.source { position(model) } else { 0 };
    let mut tokens = lists[source].clone();
    let own = tokens.len();
    let others = lists.iter().filter(|_| rules.source == VocabularySource::Union).flatten().flatten();
    let mut seen: std::collections::HashSet<&str> = ids[source].keys().copied().collect();
    tokens.extend(
        others.chain(rules.tokens.iter().map(|rule| &rule.token)).filter(|token| seen.insert(token)).cloned().map(Some),
    );
    let rows = tokens.len().next_multiple_of(rules.pad_to_multiple_of.unwrap_or(1));
    if rows > MAX_ROWS {
        return Err(Error::input(format!("the vocabulary would have {rows} rows; the limit is {MAX_ROWS}"))
            .hint("lower pad_to_multiple_of"));
    }

    let mut named: HashMap<&str, (Row, bool)> = HashMap::new();
    for rule in &rules.tokens {
        let row = match &rule.source {
            None => continue,
            Some(RowSource::Zero) => Row::new(),
            Some(RowSource::Model { model, token, token_id }) => {
                let (at, wanted) = (position(*model), token.as_ref().unwrap_or(&rule.token));
                let id = token_id.or(ids[at].get(wanted.as_str()).copied()).filter(|&id| id < lists[at].len());
                vec![(
                    at,
                    id.ok_or_else(|| {
                        Error::input(format!(
                            "tokenizer.tokens takes {:?} from {}, which has no such token",
                            rule.token, inputs[model].label
                        ))
                        .hint("name a model that has it, or give `token` or `token_id`")
                    })?,
                )]
            }
        };
        named.insert(&rule.token, (row, rule.force));
    }
    let base = recipe.base.map(position);
    let row_for = |input: usize, id: usize| -> Row {
        let Some(token) = tokens[id].as_deref() else {
            return (input == source).then_some((input, id)).into_iter().collect();
        };
        let of = |model: usize| ids[model].get(token).map(|&id| (model, id));
        match (named.get(token), of(input)) {
            (Some((row, true)), _) | (Some((row, false)), None) => row.clone(),
            (_, own) => own
                .or_else(|| of(base?))
                .map_or_else(|| merged.iter().filter_map(|&model| of(model)).collect(), |row| vec![row]),
        }
    };

    let mut aligned = Vec::new();
    for &at in &merged {
        let layout: Arc<Vec<Row>> = Arc::new((0..tokens.len()).map(|id| row_for(at, id)).collect());
        for name in inputs[&models[at]].vocabulary_tensors() {
            let Held { tensor, dtype } = inputs[&models[at]].tensors[&name].clone();
            let table = |model| {
                Some(inputs[model].tensors.get(&name)?.tensor.clone())
                    .filter(|other| other.info.shape[1..] == tensor.info.shape[1..])
            };
            let tables: Vec<_> = models.iter().map(table).collect();
            if let Some(&(model, _)) = layout.iter().flatten().find(|(model, _)| tables[*model].is_none()) {
                return Err(Error::input(format!(
                    "{name} needs rows from {}, which has none of that width",
                    inputs[&models[model]].label
                ))
                .hint("merge models of one width, or give those tokens a `source` under tokenizer.tokens"));
            }
            aligned.push((models[at], name, Held { tensor: rearranged(&tensor, tables, layout.clone(), rows), dtype }));
        }
    }
    let vocabulary = Vocabulary { source: models[source], tokens, own, rows };
    for (model, name, held) in aligned {
        inputs.get_mut(&model).expect("it was read above").tensors.insert(name, held);
    }
    Ok(vocabulary)
}

fn gather(tables: &[Option<Tensor>], layout: &[Row], width: usize) -> Result<Vec<f32>> {
    let mut values = vec![0.0; layout.len() * width];
    let mut start = 0;
    // Most rows follow each other in their source, and are read together.
    for run in layout.chunk_by(|a, b| matches!((&a[..], &b[..]), ([a], [b]) if (a.0, a.1 + 1) == *b)) {
        let target = &mut values[start * width..][..run.len() * width];
        for &(model, row) in &run[0] {
            let table = tables[model].as_ref().expect("alignment checked the tables");
            kernels::add(target, &table.read_values(row * width..(row + run.len()) * width)?);
        }
        kernels::scale(target, 1.0 / run[0].len().max(1) as f32);
        start += run.len();
    }
    Ok(values)
}

/// Rows past the layout are padding, and hold the mean of the rest.
fn rearranged(like: &Tensor, tables: Vec<Option<Tensor>>, layout: Arc<Vec<Row>>, rows: usize) -> Tensor {
    let shape = [&[rows], &like.info.shape[1..]].concat();
    let width: usize = shape[1..].iter().product();
    let compute = move |range: Range<usize>| {
        let wanted = range.start / width..range.end.div_ceil(width);
        let mut values = gather(&tables, &layout[wanted.start.min(layout.len())..wanted.end.min(layout.len())], width)?;
        if wanted.end > layout.len() {
            let mut sums = vec![0.0; width];
            for span in spans(layout.len(), 1024) {
                for row in gather(&tables, &layout[span], width)?.chunks(width) {
                    sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
                }
            }
            let mean = sums.iter().map(|sum| (sum / layout.len() as f64) as f32);
            values.extend(mean.cycle().take(wanted.len() * width - values.len()));
        }
        Ok(values[range.start % width..][..range.len()].to_vec())
    };
    OutputTensor::computed(like.info.name.clone(), shape, compute).into_tensor()
}

/// Tokenizer rules drop an embedding's padding, which surprises people.
pub fn shrinkage(before: usize, after: usize) -> Option<String> {
    let restoring = (0..20).map(|power| 1_usize << power).find(|&multiple| after.next_multiple_of(multiple) == before);
    let advice =
        restoring.map_or(String::new(), |multiple| format!("; `pad_to_multiple_of: {multiple}` keeps the size"));
    (after < before).then(|| format!("the embedding shrinks from {before} rows to {after}{advice}"))
}
