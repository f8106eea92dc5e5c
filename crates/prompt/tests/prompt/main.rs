mod checkpoint;
mod guide;
mod images;
mod prepare;
mod reader;
mod support;
mod transformers;
mod turns;
