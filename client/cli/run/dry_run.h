// gpuadmit run --dry-run.
#pragma once

#include "client/cli/arguments.h"

namespace gpuadmit::cli {

// Prints what would be started under the grant that the request would get now, and returns the
// exit status.
Result<int> dry_run(const Arguments& arguments, Console& console);

}  // namespace gpuadmit::cli
