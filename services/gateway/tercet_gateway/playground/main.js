import { startButtons } from "./buttons.js";
import { startChat } from "./chat.js";
import { startDecisions } from "./decisions.js";
import { startFleet } from "./fleet.js";
import { startKeyForm } from "./key-form.js";
import { startModels } from "./models.js";
import { startSettings } from "./settings.js";
import { startViews } from "./views.js";

startButtons();
startViews();
startKeyForm();
startSettings();
startChat();
startDecisions();
startModels();
startFleet();
