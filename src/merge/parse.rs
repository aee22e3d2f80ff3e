//! Reads mergekit's YAML into [`Recipe`]s.

use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::methods::{Base, Method};
use super::recipe::*;
use super::yaml::Node;
use crate::tensor::Dtype;
use crate::{Error, Result, text};

const TOP_KEYS: [&str; 12] = [
    "merge_method",
    "models",
    "slices",
    "modules",
    "base_model",
    "parameters",
    "dtype",
    "out_dtype",
    "tokenizer_source",
    "tokenizer",
    "chat_template",
    "name",
];

/// One document of a recipe file.
pub struct Document {
    /// What other documents call this one's result.
    pub name: Option<String>,
    pub recipe: Recipe,
    /// The model names, at the positions that the recipe refers to.
    pub inputs: Vec<String>,
    pub warnings: Vec<String>,
}

/// The documents of a recipe file, each after those that it uses. The last is the final output.
pub fn parse(yaml: &str, file: &str, options: &Options) -> Result<Vec<Document>> {
    let load = |duplicate_keys| -> std::result::Result<Vec<Value>, _> {
        serde_saphyr::from_multiple_with_options(
            yaml,
            serde_saphyr::options! { strict_booleans: true, duplicate_keys: duplicate_keys },
        )
    };
    let read = || {
        let values = load(DuplicateKeyPolicy::LastWins)
            .map_err(|error| Error::input(error.without_snippet().to_string()).hint("correct the YAML there"))?;
        let documents = values.iter().map(|value| Parser::document(&Node::root(value), options));
        let mut documents: Vec<_> = documents.collect::<Result<_>>()?;
        if let (Some(first), Err(error)) = (documents.first_mut(), load(DuplicateKeyPolicy::Error)) {
            let line = error.location().map_or(String::new(), |place| format!(" on line {}", place.line()));
            first.warnings.push(format!("a key is repeated{line}; as in mergekit, the last value counts"));
        }
        in_dependency_order(documents)
    };
    read().map_err(|error| error.within(format!("{file} is not a valid recipe")))
}

fn in_dependency_order(mut waiting: Vec<Document>) -> Result<Vec<Document>> {
    if waiting.is_empty() {
        return Err(Error::input("it is empty").hint("a recipe needs `merge_method` and `models`"));
    }
    if let [only] = &mut waiting[..] {
        // Published recipes carry a title under this key, which may equal a model's name.
        only.name = None;
    }
    let mut names = std::collections::HashSet::new();
    if let Some(twice) = waiting.iter().find(|document| !names.insert(&document.name)) {
        return Err(match &twice.name {
            Some(name) => Error::input(format!("two documents are named {name}")).hint("rename one"),
            None => Error::input("more than one document has no `name`").hint("name all but the final one"),
        });
    }
    let uses = |user: &Document, used: &Document| used.name.as_ref().is_some_and(|name| user.inputs.contains(name));
    let mut ordered: Vec<Document> = Vec::new();
    while !waiting.is_empty() {
        let ready = (0..waiting.len()).filter(|&index| !waiting.iter().any(|other| uses(&waiting[index], other)));
        let Some(next) = ready.min_by_key(|&index| waiting[index].name.is_none()) else {
            let cycle: Vec<_> = waiting.iter().filter_map(|document| document.name.as_ref()).collect();
            return Err(Error::input(format!("documents use each other in a cycle, among {}", text::some_of(&cycle)))
                .hint("a document can use only results that do not depend on it"));
        };
        ordered.push(waiting.remove(next));
    }
    let unused = ordered.iter().rev().skip(1).find(|used| !ordered.iter().any(|user| uses(user, used)));
    match unused.and_then(|document| document.name.as_ref()) {
        Some(name) => Err(Error::input(format!("nothing uses the document named {name}"))
            .hint("use it as a model in another document, or give it a recipe file of its own")),
        None => Ok(ordered),
    }
}

struct Parser {
    method: &'static Method,
    inputs: Vec<String>,
    warnings: Vec<String>,
}

impl Parser {
    fn document(root: &Node, options: &Options) -> Result<Document> {
        let mut warnings = Vec::new();
        root.check_keys(&TOP_KEYS, &mut warnings)?;
        let method = Method::named(&root.require("merge_method")?.text()?)?;
        let mut parser = Self { method, inputs: Vec::new(), warnings };
        let base = root.get("base_model").map(|node| parser.model(&node)).transpose()?;
        let modules = match root.get("modules") {
            Some(modules) if root.get("models").or(root.get("slices")).is_none() => {
                let module = |(name, node): (&str, Node)| {
                    node.check_keys(&["models", "slices", "parameters"], &mut parser.warnings)?;
                    Ok(Module {
                        name: Some(name.into()),
                        slices: parser.slices(&node, base)?,
                        parameters: parser.parameters(&node, false)?,
                    })
                };
                modules.fields()?.into_iter().map(module).collect::<Result<_>>()?
            }
            Some(_) => {
                return Err(root.error("has `modules` beside `models` or `slices`").hint("keep one of the three"));
            }
            None => vec![Module { name: None, slices: parser.slices(root, base)?, parameters: Parameters::new() }],
        };
        let dtype = |key| root.get(key).map(|node| dtype(&node)).transpose();
        let recipe = Recipe {
            method: method.name.into(),
            base,
            modules,
            parameters: parser.parameters(root, false)?,
            dtype: dtype("out_dtype")?.or(dtype("dtype")?),
            tokenizer: parser.tokenizer(root)?,
            chat_template: root.get("chat_template").map(|node| node.text()).transpose()?,
            // A seed that changes nothing must not make a merge look new.
            options: Options { seed: if method.random { options.seed } else { 0 }, ..options.clone() },
        };
        let name = root.get("name").and_then(|node| node.text().ok());
        Ok(Document { name, recipe, inputs: parser.inputs, warnings: parser.warnings })
    }

    fn input(&mut self, name: &str) -> usize {
        let name = name.trim().trim_end_matches('/');
        self.inputs.iter().position(|known| known == name).unwrap_or_else(|| {
            self.inputs.push(name.into());
            self.inputs.len() - 1
        })
    }

    /// `path`, `path+adapter`, or a mapping with `model` and `lora`.
    fn model(&mut self, node: &Node) -> Result<ModelRef> {
        if !node.value.is_object() {
            let text = node.text()?;
            let (model, lora) = text.split_once('+').map_or((&*text, None), |(model, lora)| (model, Some(lora)));
            return Ok(ModelRef { model: self.input(model), lora: lora.map(|lora| self.input(lora)) });
        }
        node.check_keys(&["model", "lora"], &mut self.warnings)?;
        let mut input = |node: Node| -> Result<usize> {
            let revision = node.get("revision").map(|revision| revision.text()).transpose()?;
            let path = if node.value.is_object() { node.require("path")?.text()? } else { node.text()? };
            Ok(self.input(&revision.map_or(path.clone(), |revision| format!("{path}@{revision}"))))
        };
        Ok(ModelRef { model: input(node.require("model")?)?, lora: node.get("lora").map(input).transpose()? })
    }

    fn slices(&mut self, node: &Node, base: Option<ModelRef>) -> Result<Vec<Slice>> {
        match (node.get("models"), node.get("slices")) {
            (Some(models), None) => {
                let mut sources = self.sources(&models, false)?;
                if let Some(base) = base.filter(|&base| sources.iter().all(|source| source.model != base)) {
                    sources.push(Source { model: base, layers: None, parameters: Parameters::new() });
                }
                let slice = Slice { sources, base, parameters: Parameters::new() };
                self.check_inputs(&models, &slice, false)?;
                Ok(vec![slice])
            }
            (None, Some(slices)) => slices.items()?.iter().map(|slice| self.slice(slice, base)).collect(),
            _ => {
                Err(node.error("must have either `models` or `slices`").hint("list the models to merge under `models`"))
            }
        }
    }

    fn slice(&mut self, node: &Node, base: Option<ModelRef>) -> Result<Slice> {
        node.check_keys(&["sources", "base_model", "parameters"], &mut self.warnings)?;
        let slice = Slice {
            sources: self.sources(&node.require("sources")?, true)?,
            base: node.get("base_model").map(|node| self.model(&node)).transpose()?.or(base),
            parameters: self.parameters(node, false)?,
        };
        let lengths: Vec<_> =
            slice.sources.iter().filter_map(|source| source.layers).map(|[start, end]| end - start).collect();
        if lengths.iter().any(|&length| length != lengths[0]) || self.method.name == "passthrough" && lengths.len() > 1
        {
            return Err(node
                .error(format!(
                    "has sources of {lengths:?} layers, but the sources of one slice are blended layer by layer"
                ))
                .hint("to stack ranges, give each one a slice of its own"));
        }
        self.check_inputs(node, &slice, true)?;
        Ok(slice)
    }

    fn sources(&mut self, list: &Node, ranged: bool) -> Result<Vec<Source>> {
        let mut sources = Vec::new();
        for node in list.items()? {
            let keys = ["model", "parameters", "layer_range"];
            node.check_keys(&keys[..2 + usize::from(ranged)], &mut self.warnings)?;
            let layers = ranged.then(|| layer_range(&node.require("layer_range")?)).transpose()?;
            sources.push(Source {
                model: self.model(&node.require("model")?)?,
                layers,
                parameters: self.parameters(&node, true)?,
            });
        }
        Ok(sources)
    }

    fn check_inputs(&self, node: &Node, slice: &Slice, ranged: bool) -> Result<()> {
        let Method { name, base, others, .. } = self.method;
        for (index, source) in slice.sources.iter().enumerate() {
            if slice.sources[..index].iter().any(|earlier| earlier.model == source.model) {
                let hint = if ranged { "to repeat layers, give each range a slice of its own" } else { "list it once" };
                return Err(node.error(format!("lists {} twice", self.inputs[source.model.model])).hint(hint));
            }
        }
        let has_base = *base != Base::Ordinary && slice.sources.iter().any(|source| Some(source.model) == slice.base);
        if matches!(base, Base::Origin | Base::First) && !has_base {
            return Err(match slice.base {
                None => Error::input(format!("{name} needs a `base_model`")).hint("add `base_model` to the recipe"),
                Some(base) => node
                    .error(format!("lacks the base model, {}", self.inputs[base.model]))
                    .hint("add it to the sources"),
            });
        }
        let found = slice.sources.len() - usize::from(has_base);
        // A slice of the base alone passes its layers through.
        if others.contains(&found) || ranged && has_base && found == 0 {
            return Ok(());
        }
        let wanted = if others.start() == others.end() { "exactly" } else { "at least" };
        let besides = if *base == Base::Ordinary { "" } else { " besides the base" };
        Err(node
            .error(format!(
                "has {}{besides}, but {name} takes {wanted} {}",
                text::count(found, "model"),
                others.start()
            ))
            .hint("change the list of models, or the method"))
    }

    fn parameters(&mut self, owner: &Node, of_one_input: bool) -> Result<Parameters> {
        let Some(node) = owner.get("parameters") else { return Ok(Parameters::new()) };
        let shared = self.method.shared.iter().filter(|_| !of_one_input);
        let known: Vec<_> = self.method.per_input.iter().chain(shared).map(|parameter| parameter.name).collect();
        let mut parameters = Parameters::new();
        for (name, setting) in node.fields()?.into_iter().filter(|(_, setting)| !setting.value.is_null()) {
            if known.contains(&name) {
                parameters.insert(name.into(), self.rules(&setting)?);
            } else if let Some(meant) =
                text::near_miss(name, known.iter().copied()).filter(|_| !Method::any_takes(name))
            {
                return Err(Error::input(format!("unknown parameter {}", setting.path()))
                    .hint(format!("did you mean `{meant}`?")));
            } else if name != "int8_mask" {
                self.warnings.push(format!("{} has no effect on {} and is ignored", setting.path(), self.method.name));
            }
        }
        Ok(parameters)
    }

    fn rules(&mut self, setting: &Node) -> Result<Vec<Rule>> {
        let values = |node: &Node| match node.value {
            Value::Array(_) => node.items()?.iter().map(Node::number).collect(),
            _ => Ok(vec![node.number()?]),
        };
        let entries = setting.items().unwrap_or_else(|_| vec![setting.clone()]);
        if !entries.iter().any(|entry| entry.value.is_object()) {
            return Ok(vec![Rule { filter: None, values: values(setting)? }]);
        }
        let rule = |entry: &Node| {
            entry.check_keys(&["filter", "value"], &mut self.warnings)?;
            let filter = entry.get("filter").map(|filter| filter.text()).transpose()?.filter(|filter| filter != "*");
            Ok(Rule { filter, values: values(&entry.require("value")?)? })
        };
        entries.iter().map(rule).collect()
    }

    fn tokenizer(&mut self, root: &Node) -> Result<Option<TokenizerRules>> {
        let rules = |source| TokenizerRules { source, tokens: Vec::new(), pad_to_multiple_of: None };
        let node = match (root.get("tokenizer_source"), root.get("tokenizer")) {
            (None, None) => return Ok(None),
            (Some(source), None) => return Ok(Some(rules(self.vocabulary_source(&source)?))),
            (None, Some(node)) => node,
            _ => return Err(root.error("has both `tokenizer_source` and `tokenizer`").hint("keep one of them")),
        };
        node.check_keys(&["source", "tokens", "pad_to_multiple_of"], &mut self.warnings)?;
        let mut rules =
            rules(node.get("source").map_or(Ok(VocabularySource::Union), |source| self.vocabulary_source(&source))?);
        rules.pad_to_multiple_of =
            node.get("pad_to_multiple_of").map(|pad| pad.count()).transpose()?.filter(|&pad| pad > 0);
        for (token, rule) in node.get("tokens").map(|tokens| tokens.fields()).transpose()?.unwrap_or_default() {
            rule.check_keys(&["source", "force"], &mut self.warnings)?;
            let source = rule.get("source").map(|source| self.row_source(&source)).transpose()?;
            let force = rule.get("force").map(|force| force.number()).transpose()?.is_some_and(|force| force != 0.0);
            rules.tokens.push(TokenRule { token: token.into(), source, force });
        }
        Ok(Some(rules))
    }

    fn vocabulary_source(&mut self, node: &Node) -> Result<VocabularySource> {
        Ok(match node.value.as_str() {
            Some("base") => VocabularySource::Base,
            Some("union") => VocabularySource::Union,
            _ => VocabularySource::Model(self.model(node)?),
        })
    }

    fn row_source(&mut self, node: &Node) -> Result<RowSource> {
        let Some(kind) = node.get("kind") else {
            return Ok(RowSource::Model { model: self.model(node)?, token: None, token_id: None });
        };
        node.check_keys(&["kind", "model", "token", "token_id"], &mut self.warnings)?;
        match kind.text()?.as_str() {
            "zero" => Ok(RowSource::Zero),
            "model_token" => Ok(RowSource::Model {
                model: self.model(&node.require("model")?)?,
                token: node.get("token").map(|token| token.text()).transpose()?,
                token_id: node.get("token_id").map(|id| id.count()).transpose()?,
            }),
            other => Err(kind.error(format!("is {other}")).hint(text::suggest(other, ["zero", "model_token"]))),
        }
    }
}

fn layer_range(node: &Node) -> Result<[usize; 2]> {
    match node.items()?.iter().map(Node::count).collect::<Result<Vec<_>>>()?[..] {
        [start, end] if start <= end => Ok([start, end]),
        _ => Err(node.error(format!("is {}", node.value)).hint("write [first, last + 1], such as [0, 16]")),
    }
}

fn dtype(node: &Node) -> Result<Dtype> {
    let name = node.text()?;
    Dtype::from_torch(&name).ok_or_else(|| {
        node.error(format!("is {name}, which is not a floating-point type"))
            .hint("use bfloat16, float16, float32 or float64")
    })
}
