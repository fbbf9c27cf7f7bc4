// Prints the public surface of the built TypeScript SDK, as one fact a line. Run it in that folder.

const path = require("node:path");
const ts = require(path.resolve("node_modules/typescript"));

const entries = Object.entries(require(path.resolve("package.json")).exports).flatMap(
  ([name, target]) =>
    target.import ? [[path.posix.join("tidegate", name), target.import.types]] : [],
);
const program = ts.createProgram(
  entries.map(([, file]) => file),
  { strict: true, module: ts.ModuleKind.NodeNext, target: ts.ScriptTarget.ESNext },
);
const checker = program.getTypeChecker();
const facts = new Set();
const exported = new Map();

const isOurs = (node) => !node.getSourceFile().fileName.includes("node_modules/");
const isPublic = (node) =>
  isOurs(node) &&
  !(ts.getCombinedModifierFlags(node) & ts.ModifierFlags.NonPublicAccessibilityModifier) &&
  !(node.name && ts.isPrivateIdentifier(node.name));

/** An exported type is spelled out once, under its own name. Any other is, wherever it is used. */
function describe(name, type, { isInput = false, isRoot = false } = {}) {
  const known = !isRoot && exported.get(type);
  if (known) return void facts.add(`${name}: ${known}`);
  if (type.isUnion() && !(type.flags & ts.TypeFlags.Boolean)) {
    return type.types.forEach((option) => describe(name, option, { isInput }));
  }
  if (!type.isIntersection() && !type.symbol?.declarations?.some(isOurs)) {
    return void facts.add(
      `${name}: ${checker.typeToString(type, undefined, ts.TypeFormatFlags.NoTruncation)}`,
    );
  }
  for (const signature of [...type.getCallSignatures(), ...type.getConstructSignatures()]) {
    if (signature.declaration && !isPublic(signature.declaration)) continue;
    signature.parameters.forEach((parameter, index) => {
      describe(`${name}(${index})`, checker.getTypeOfSymbol(parameter), { isInput: true });
      if (!checker.isOptionalParameter(parameter.valueDeclaration))
        facts.add(`${name} needs ${index}`);
    });
    describe(`${name}()`, signature.getReturnType());
  }
  for (const member of type.getProperties().filter((each) => each.declarations?.some(isPublic))) {
    const field = checker.symbolToString(member);
    facts.add(`${name}.${field}`);
    describe(`${name}.${field}`, checker.getTypeOfSymbol(member), { isInput });
    if (isInput && !(member.flags & ts.SymbolFlags.Optional)) facts.add(`${name} needs ${field}`);
  }
}

const roots = entries.flatMap(([entry, file]) => {
  const module = checker.getSymbolAtLocation(program.getSourceFile(file));
  return checker.getExportsOfModule(module).map((alias) => {
    const symbol = alias.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(alias) : alias;
    if (symbol.flags & ts.SymbolFlags.Type)
      exported.set(checker.getDeclaredTypeOfSymbol(symbol), alias.name);
    return [`${entry} ${alias.name}`, symbol];
  });
});
for (const [name, symbol] of roots) {
  facts.add(name);
  if (symbol.flags & ts.SymbolFlags.Value) describe(name, checker.getTypeOfSymbol(symbol));
  if (symbol.flags & ts.SymbolFlags.Type) {
    const isInput = /Options$|^New|^Limit$/.test(symbol.name);
    describe(name, checker.getDeclaredTypeOfSymbol(symbol), { isInput, isRoot: true });
  }
}
console.log([...facts].sort().join("\n"));
