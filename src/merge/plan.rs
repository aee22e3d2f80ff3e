//! Works out every output tensor from the recipe and the inputs' headers, reading no weights.

use std::collections::{BTreeMap, BTreeSet};

use super::input::{Input, comes_first, main_stack};
use super::job::{Job, Operand, Values};
use super::methods::{Base, Method, Parameter};
use super::recipe::{ModelRef, Module, Parameters, Recipe, Slice, Source};
use crate::format::{TensorInfo, gguf};
use crate::tensor::{Dtype, layer_of, shape_text};
use crate::{Error, Result, text};

const MODULES: [&str; 6] = ["text_decoder", "vision_tower", "multi_modal_projector", "encoder", "decoder", "default"];
const MAX_LAYERS: usize = 4096;

fn in_module(module: Option<&str>, name: &str) -> bool {
    let projector = name.contains("multi_modal_projector.");
    let vision = ["vision_tower.", "vision_model.", "visual."].iter().any(|part| name.contains(part));
    match module {
        Some("text_decoder") => !vision && !projector,
        Some("vision_tower") => vision,
        Some("multi_modal_projector") => projector,
        Some("encoder") => name.contains("encoder."),
        Some("decoder") => !name.contains("encoder."),
        _ => true,
    }
}

/// The layers of one module in the output, each by the model and layer that it follows.
pub struct Stacking {
    pub module: Option<String>,
    pub layers: Vec<(ModelRef, usize)>,
}

#[derive(Default)]
pub struct Plan {
    pub jobs: Vec<Job>,
    /// Only for modules that were put together from slices.
    pub stackings: Vec<Stacking>,
    /// Tensors that some of their inputs lack.
    pub partial: Vec<String>,
}

/// Where in the recipe a tensor is being made.
struct Place<'a> {
    module: &'a Module,
    slice: &'a Slice,
    sources: &'a [Source],
    /// From 0 to 1 through the slice's layers.
    position: f64,
}

pub struct Planner<'a> {
    pub recipe: &'a Recipe,
    pub method: &'static Method,
    pub inputs: &'a BTreeMap<ModelRef, Input>,
    pub donor: &'a Input,
}

fn position(layer: usize, layers: usize) -> f64 {
    if layers > 1 { layer as f64 / (layers - 1) as f64 } else { 1.0 }
}

impl Planner<'_> {
    pub fn plan(&self) -> Result<Plan> {
        let mut plan = Plan::default();
        for module in &self.recipe.modules {
            self.plan_module(module, &mut plan)?;
        }
        let mut names = BTreeSet::new();
        match plan.jobs.iter().find(|job| !names.insert(&job.info.name)) {
            Some(job) => {
                Err(Error::input(format!("two modules both give {}", job.info.name)).hint("list each part once"))
            }
            None if plan.jobs.is_empty() => {
                Err(Error::input("the recipe selects no tensors").hint("check its modules"))
            }
            None => Ok(plan),
        }
    }

    fn is_base(&self, slice: &Slice, source: &Source) -> bool {
        self.method.base != Base::Ordinary && Some(source.model) == slice.base
    }

    fn depth(&self, source: &Source, stack: &str) -> usize {
        let layers = self.inputs[&source.model].tensors.keys().filter_map(|name| layer_of(name));
        layers.filter(|(prefix, ..)| *prefix == stack).map(|(_, layer, _)| layer.saturating_add(1)).max().unwrap_or(0)
    }

    fn plan_module(&self, module: &Module, plan: &mut Plan) -> Result<()> {
        let part = module.name.as_deref();
        if let Some(name) = part.filter(|name| !MODULES.contains(name)) {
            return Err(Error::input(format!("unknown module {name}")).hint(text::suggest(name, MODULES)));
        }
        let sizes = self.donor.tensors.iter().map(|(name, held)| (name.as_str(), held.tensor.info.elements()));
        let stack = main_stack(sizes.filter(|(name, _)| in_module(part, name)));
        let (Some(first), Some(last)) = (module.slices.first(), module.slices.last()) else { return Ok(()) };
        let outside = |sources: &[Source], early: bool| -> BTreeSet<&String> {
            let names = sources.iter().flat_map(|source| self.inputs[&source.model].tensors.keys());
            let in_stack = |name: &str| layer_of(name).is_some_and(|(prefix, ..)| Some(prefix) == stack);
            names.filter(|name| in_module(part, name) && !in_stack(name) && comes_first(name) == early).collect()
        };
        let plan_end = |slice, sources: &[Source], early, plan: &mut Plan| {
            outside(sources, early).into_iter().try_for_each(|name| {
                // A second stack, such as a vision tower, has a gradient of its own.
                let position = layer_of(name)
                    .map_or(0.0, |(prefix, layer, _)| position(layer, self.depth(&sources[0], prefix)).min(1.0));
                self.plan_tensor(&Place { module, slice, sources, position }, name, |_| name.clone(), plan)
            })
        };

        plan_end(first, &first.sources, true, plan)?;
        let mut stacked = Vec::new();
        for slice in &module.slices {
            self.plan_layers(module, slice, stack, &mut stacked, plan)?;
        }
        // mergekit takes the head from no more sources than the embedding, where the method allows.
        let fewer = &last.sources[..last.sources.len().min(first.sources.len())];
        let has_base = fewer.iter().any(|source| self.is_base(last, source));
        let suffices = self.method.accepts(has_base, fewer.len() - usize::from(has_base));
        plan_end(last, if suffices { fewer } else { &last.sources }, false, plan)?;
        if first.sources.iter().any(|source| source.layers.is_some()) {
            if stacked.is_empty() || stacked.len() > MAX_LAYERS {
                return Err(Error::input(format!(
                    "the slices give {} layers; a model has 1 to {MAX_LAYERS}",
                    stacked.len()
                ))
                .hint("a layer_range of [0, 16] takes layers 0 to 15"));
            }
            plan.stackings.push(Stacking { module: module.name.clone(), layers: stacked });
        }
        Ok(())
    }

    fn plan_layers(
        &self,
        module: &Module,
        slice: &Slice,
        stack: Option<&str>,
        stacked: &mut Vec<(ModelRef, usize)>,
        plan: &mut Plan,
    ) -> Result<()> {
        let stack = stack.unwrap_or_default();
        let mut ranges = BTreeMap::new();
        let mut layers = None;
        for source in &slice.sources {
            let (label, depth) = (&self.inputs[&source.model].label, self.depth(source, stack));
            let [start, end] = source.layers.unwrap_or([0, depth]);
            if end > depth || depth > MAX_LAYERS {
                return Err(Error::input(format!(
                    "layer_range [{start}, {end}] does not fit {label}, which has {depth} layers"
                ))
                .hint(format!("the end of a range is at most {}", depth.min(MAX_LAYERS))));
            }
            let (other, length) = *layers.get_or_insert((label, end - start));
            if length != end - start {
                return Err(Error::input(format!(
                    "{other} has {length} layers under {stack}, but {label} has {}",
                    end - start
                ))
                .hint("merge models of one architecture, and use `slices` to line up different depths"));
            }
            ranges.insert(source.model, start);
        }
        let layers = layers.map_or(0, |(_, length)| length);
        for offset in 0..layers {
            let prefix_in = |source: &Source| format!("{stack}{}.", ranges[&source.model] + offset);
            let mut suffixes = BTreeSet::new();
            for source in &slice.sources {
                let prefix = prefix_in(source);
                let names = self.inputs[&source.model].tensors.range(prefix.clone()..).map(|(name, _)| name);
                suffixes.extend(names.map_while(|name| name.strip_prefix(&prefix)));
            }
            let place = Place { module, slice, sources: &slice.sources, position: position(offset, layers) };
            for suffix in suffixes {
                let name = format!("{stack}{}.{suffix}", stacked.len());
                self.plan_tensor(&place, &name, |source| format!("{}{suffix}", prefix_in(source)), plan)?;
            }
            stacked.push((slice.sources[0].model, ranges[&slice.sources[0].model] + offset));
        }
        Ok(())
    }

    fn plan_tensor(
        &self,
        place: &Place,
        name: &str,
        name_in: impl Fn(&Source) -> String,
        plan: &mut Plan,
    ) -> Result<()> {
        let mut holders = Vec::new();
        for source in place.sources {
            let (input, own_name) = (&self.inputs[&source.model], name_in(source));
            holders.extend(input.tensors.get(&own_name).map(|held| (source, input, own_name, held)));
        }
        let (_, first, _, first_held) = holders[0];
        let shape = first_held.tensor.info.shape.clone();
        if let Some((_, other, _, held)) = holders.iter().find(|(.., held)| held.tensor.info.shape != shape) {
            let (a, b) = (shape_text(&shape), shape_text(&held.tensor.info.shape));
            return Err(Error::input(format!("{name} is {a} in {} but {b} in {}", first.label, other.label))
                .hint("merge models of one architecture and size"));
        }
        let is_base = |source: &Source| self.is_base(place.slice, source);
        holders.sort_by_key(|(source, ..)| !is_base(source));
        let has_base = is_base(holders[0].0);
        let usable = self.method.accepts(has_base, holders.len() - usize::from(has_base));
        if holders.len() < place.sources.len() {
            plan.partial.push(name.into());
        }
        let is_fixed = holders.iter().any(|(.., held)| !held.dtype.is_float()) || name == "rope_freqs.weight";
        if !usable && holders.len() > 1 && !is_fixed {
            let lacking =
                place.sources.iter().filter(|source| holders.iter().all(|(holder, ..)| holder.model != source.model));
            let lacking: Vec<_> = lacking.map(|source| &self.inputs[&source.model].label).collect();
            return Err(Error::input(format!(
                "{name} is missing from {}, and {} cannot merge the rest",
                text::some_of(&lacking),
                self.method.name
            ))
            .hint("merge models that have the same tensors"));
        }

        let common =
            holders.iter().map(|(.., held)| held.dtype).reduce(Dtype::promoted_with).unwrap_or(first_held.dtype);
        let mut info = TensorInfo { name: name.into(), dtype: if is_fixed { first_held.dtype } else { common }, shape };
        if !is_fixed && (!self.donor.model.is_gguf() || gguf::takes_main_type(&info)) {
            info.dtype = self.recipe.dtype.unwrap_or(common);
        }
        let mut job = Job {
            info,
            method: self.method,
            base: None,
            inputs: Vec::new(),
            shared: Values::default(),
            seed: self.recipe.options.seed,
            copies: is_fixed || !usable,
        };
        let scopes = [&place.slice.parameters, &place.module.parameters, &self.recipe.parameters];
        for (source, input, own_name, held) in holders {
            let mut operand =
                Operand { model: input.label.clone(), tensor: held.tensor.clone(), values: Values::default() };
            if !job.copies && !is_base(source) {
                let scopes = [&source.parameters, scopes[0], scopes[1], scopes[2]];
                operand.values = resolve(
                    self.method.per_input,
                    &scopes,
                    input,
                    &own_name,
                    place.position,
                    &format!("model {}", input.label),
                )?;
            }
            if is_base(source) && self.method.base != Base::First {
                job.base = Some(operand)
            } else {
                job.inputs.push(operand)
            }
        }
        if !job.copies {
            job.shared = resolve(self.method.shared, &scopes, self.donor, name, place.position, self.method.name)?;
            (self.method.check)(&job).map_err(|why| {
                Error::input(format!("cannot merge {name}")).cause(why).hint("change those parameters")
            })?;
            job.copies = job.inputs[0].values.0.get("scale") == Some(&1.0);
        }
        plan.jobs.push(job);
        Ok(())
    }
}

/// The first scope with a rule for this tensor wins; then the method's default.
fn resolve(
    wanted: &[Parameter],
    scopes: &[&Parameters],
    input: &Input,
    tensor: &str,
    position: f64,
    owner: &str,
) -> Result<Values> {
    let value = |parameter: &Parameter| {
        let name = parameter.name;
        let rules = || scopes.iter().filter_map(|scope| scope.get(name)).flatten();
        let rule = rules().find(|rule| rule.filter.as_ref().is_none_or(|filter| input.matches(tensor, filter)));
        match rule.map(|rule| rule.at(position, parameter.is_flag)).or(parameter.default) {
            Some(value) => Ok((name, value)),
            None if rules().next().is_none() => Err(Error::input(format!("{owner} needs parameters.{name}"))
                .hint(format!("add `parameters: {{{name}: 0.5}}`, with the value that you want"))),
            None => Err(Error::input(format!("{owner} needs parameters.{name}, and no filter covers {tensor}"))
                .hint("end the list with a rule that has a `value` and no `filter`")),
        }
    };
    wanted.iter().map(value).collect::<Result<_>>().map(Values)
}
